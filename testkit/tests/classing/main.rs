//! Statement classing against what real servers do, on the drivers' bare connections.

mod catalogues;
mod generator;
mod properties;
mod session;
