//! The testkit's own tests: a fault that is not injected would let every other test pass.

mod relay;
#[cfg(all(feature = "postgres", feature = "mysql"))]
mod servers;
