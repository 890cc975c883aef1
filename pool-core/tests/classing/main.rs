//! Statement classing by example. The testkit checks it against real servers.

mod examples;
mod scale;
