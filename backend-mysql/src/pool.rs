//! The public types, and their query methods.

use std::ops::Deref;

use futures_util::{FutureExt, TryFutureExt};
use mysql_async::prelude::FromRow;
use mysql_async::{Conn, Params};

use crate::connect::Dialer;
use crate::driver::MySql;
use crate::request::{Output, Query};
use crate::{Done, Error, Target};

millpond_core::sql_types!(MySql, Conn);

impl Builder {
    #[doc(hidden)]
    pub fn tunnel(mut self, tunnel: impl crate::Tunnel) -> Self {
        if let Ok(dialer) = &mut self.dialer {
            dialer.tunnel = Some(Box::new(tunnel));
        }
        self
    }
}

impl Deref for Lease {
    type Target = Conn;

    /// Nothing can be sent through a shared reference, so this alone causes no reset.
    fn deref(&self) -> &Conn {
        self.0.peek().link.peek()
    }
}

/// The managed calls, given how `$this` runs a `$request`.
macro_rules! queries {
    (&$($mut:ident)?, |$this:ident, $request:ident| $run:expr) => {
        /// Runs a prepared statement, and returns its rows.
        #[track_caller]
        pub fn exec<T: FromRow, S: AsRef<str> + Send + Sync, P: Into<Params>>(
            &$($mut)? self,
            sql: S,
            params: P,
        ) -> impl Future<Output = Result<Vec<T>, Error>> + Send {
            let ($this, $request) = (self, Query::new(sql, Some(params.into()), usize::MAX));
            $run.map(|output| output.and_then(Output::all))
        }

        /// Runs a prepared statement, and returns its first row.
        #[track_caller]
        pub fn exec_first<T: FromRow, S: AsRef<str> + Send + Sync, P: Into<Params>>(
            &$($mut)? self,
            sql: S,
            params: P,
        ) -> impl Future<Output = Result<Option<T>, Error>> + Send {
            let ($this, $request) = (self, Query::new(sql, Some(params.into()), 1));
            $run.map(|output| output.and_then(Output::first))
        }

        /// Runs a prepared statement, and returns the affected rows and the insert id.
        #[track_caller]
        pub fn exec_drop<S: AsRef<str> + Send + Sync, P: Into<Params>>(
            &$($mut)? self,
            sql: S,
            params: P,
        ) -> impl Future<Output = Result<Done, Error>> + Send {
            let ($this, $request) = (self, Query::new(sql, Some(params.into()), 0));
            $run.map_ok(|output| output.done)
        }

        /// Runs SQL as text, and returns the rows of its first statement. It takes no parameters, so
        /// never build it from users' text.
        #[track_caller]
        pub fn query<T: FromRow, S: AsRef<str> + Send + Sync>(
            &$($mut)? self,
            sql: S,
        ) -> impl Future<Output = Result<Vec<T>, Error>> + Send {
            let ($this, $request) = (self, Query::new(sql, None, usize::MAX));
            $run.map(|output| output.and_then(Output::all))
        }

        /// As [`query`](Self::query), for the first row.
        #[track_caller]
        pub fn query_first<T: FromRow, S: AsRef<str> + Send + Sync>(
            &$($mut)? self,
            sql: S,
        ) -> impl Future<Output = Result<Option<T>, Error>> + Send {
            let ($this, $request) = (self, Query::new(sql, None, 1));
            $run.map(|output| output.and_then(Output::first))
        }

        /// As [`query`](Self::query), for the affected rows and the insert id of its last statement.
        #[track_caller]
        pub fn query_drop<S: AsRef<str> + Send + Sync>(
            &$($mut)? self,
            sql: S,
        ) -> impl Future<Output = Result<Done, Error>> + Send {
            let ($this, $request) = (self, Query::new(sql, None, 0));
            $run.map_ok(|output| output.done)
        }
    };
}

impl Pool {
    queries!(&, |this, request| this.0.pool.call(request));
}

impl Read {
    queries!(&, |this, request| this.pool.read(request));
}

impl Lease {
    queries!(&mut, |this, request| {
        this.0.end_peek();
        this.0.call(request)
    });
}

impl Transaction<'_> {
    queries!(&mut, |this, request| this.0.call(request));
}
