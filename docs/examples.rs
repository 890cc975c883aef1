//! The pages whose examples run as doctests. Each backend does the same for its own.
#![doc = include_str!("../README.md")]
#![doc = include_str!("backends.md")]
#![doc = include_str!("moving.md")]
#![doc = include_str!("settings.md")]

#[cfg(test)]
mod api;
