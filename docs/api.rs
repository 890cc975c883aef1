//! What users' code may assume of the public types, though no signature says so.

use std::fmt::Debug;

const fn shareable<T: Debug + Send + Sync + Unpin + 'static>() {}
const fn handle<T: Clone + Debug + Send + Sync + 'static>() {}
const fn error<T: std::error::Error + Clone + Send + Sync + 'static>() {}

/// Each backend has these names, with these traits.
macro_rules! common {
    ($($backend:ident),+) => {$(
        const _: () = {
            use $backend::*;
            handle::<Pool>();
            shareable::<(Builder, Lease)>();
            error::<Error>();
            handle::<(Result<()>, ErrorKind, Health, Holder, Stats, stats::Totals)>();
            handle::<(Settings, Limit, Names, Reset, Validation)>();
        };
    )+};
}

/// And those for a server have these too.
macro_rules! server {
    ($($backend:ident),+) => {$(
        const _: () = {
            use $backend::*;
            handle::<(Read, Target, Credentials, Isolation, TransactionOptions)>();
            shareable::<Transaction<'static>>();
        };
    )+};
}

common!(millpond_mysql, millpond_postgres, millpond_sqlite);
server!(millpond_mysql, millpond_postgres);
