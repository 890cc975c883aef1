//! Runs and findings, in forms for people.

mod picture;
mod table;
mod timeline;

pub use self::picture::picture;
pub use self::table::{coverage, table};
pub use self::timeline::timeline;
