//! URLs and the choice of a host, with no driver.

mod route;
mod url;
