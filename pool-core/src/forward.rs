//! The methods that every pool has, for a backend's own pool type.

/// Gives a backend's pool type every method of [`Pool`](crate::Pool) that a user needs.
///
/// It takes the path from `self` to the core's pool, the backend's error and lease types, and a
/// function that wraps the core's lease.
///
/// ```
/// use millpond_core::{Error, FnBackend};
///
/// type Files = FnBackend<std::fs::File, std::io::Error>;
/// pub struct Pool(millpond_core::Pool<Files>);
/// pub struct Lease(millpond_core::Lease<Files>);
///
/// impl Pool {
///     millpond_core::pool_methods!(0, Error<std::io::Error>, Lease, Lease);
/// }
/// ```
#[doc(hidden)]
#[macro_export]
macro_rules! pool_methods {
    ($($field:tt).+, $error:ty, $lease:ty, $wrap:expr) => {
        /// Waits its turn for a connection, for at most `acquire_timeout`. Dropping the future gives
        /// up the place in line and loses nothing.
        #[track_caller]
        pub fn acquire(&self) -> impl Future<Output = ::std::result::Result<$lease, $error>> + Send + '_ {
            $crate::TryFutureExt::map_ok(self.$($field).+.acquire(), $wrap)
        }

        /// As [`acquire`](Self::acquire), with `limit` in place of `acquire_timeout`.
        #[track_caller]
        pub fn acquire_within(
            &self,
            limit: ::std::time::Duration,
        ) -> impl Future<Output = ::std::result::Result<$lease, $error>> + Send + '_ {
            $crate::TryFutureExt::map_ok(self.$($field).+.acquire_within(limit), $wrap)
        }

        /// Takes a connection only if no other borrower stands in the way, and otherwise fails at
        /// once as `Busy`. It may wait for a check or for one dial.
        #[track_caller]
        pub fn try_acquire(
            &self,
        ) -> impl Future<Output = ::std::result::Result<$lease, $error>> + Send + '_ {
            $crate::TryFutureExt::map_ok(self.$($field).+.try_acquire(), $wrap)
        }

        /// Takes `count` connections together, within `acquire_timeout`. Callers that each need
        /// several cannot deadlock this way.
        #[track_caller]
        pub fn acquire_many(
            &self,
            count: usize,
        ) -> impl Future<Output = ::std::result::Result<Vec<$lease>, $error>> + Send + '_ {
            let acquire = self.$($field).+.acquire_many(count);
            async move { Ok(acquire.await?.into_iter().map($wrap).collect()) }
        }

        /// As [`acquire`](Self::acquire), for a plain thread or `spawn_blocking`. On an async thread
        /// it is an error.
        #[track_caller]
        pub fn acquire_blocking(&self) -> ::std::result::Result<$lease, $error> {
            self.$($field).+.acquire_blocking().map($wrap)
        }

        /// One consistent snapshot of the pool.
        pub fn stats(&self) -> $crate::Stats {
            self.$($field).+.stats()
        }

        /// Asks whether the server answers now, without queueing behind callers. It takes one round
        /// trip if a connection is idle, and about `connect_timeout` if the server is silent.
        pub async fn health(&self) -> $crate::Health {
            self.$($field).+.health().await
        }

        /// The leases that are out, the oldest first.
        pub fn holders(&self) -> Vec<$crate::Holder> {
            self.$($field).+.holders()
        }

        /// Changes `max_size`. Surplus connections close now if idle, and otherwise as they come
        /// back.
        pub fn resize(&self, max_size: usize) -> ::std::result::Result<(), $error> {
            self.$($field).+.resize(max_size)
        }

        /// Replaces every connection, for instance after credentials have changed. Lent ones serve
        /// their borrowers to the end.
        pub fn retire_all(&self) {
            self.$($field).+.retire_all();
        }

        /// Fails every waiter and every later caller, and waits at most `limit` for the leases to
        /// come back and the connections to close. The error names the leases that are still out.
        pub async fn close(&self, limit: ::std::time::Duration) -> ::std::result::Result<(), $error> {
            self.$($field).+.close(limit).await
        }
    };
}
