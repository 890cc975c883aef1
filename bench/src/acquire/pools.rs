//! Each pool over a connection that does nothing, with a 30 s deadline and otherwise its defaults.

use std::convert::Infallible;
use std::future::Future;
use std::sync::Arc;
use std::time::Duration;

use asyncband::pool::{ManageObject, ObjectStatus, bounded};
use deadpool::managed::{Metrics, RecycleResult};
use millpond_core::FnBackend;

const DEADLINE: Duration = Duration::from_secs(30);

pub trait Pool: Clone + Send + Sync + 'static {
    fn open(size: usize) -> impl Future<Output = Self>;
    fn take(&self) -> impl Future<Output = impl Send> + Send;
}

pub struct Nothing;

pub type Millpond = millpond_core::Pool<FnBackend<u64, Infallible>>;

impl Pool for Millpond {
    async fn open(size: usize) -> Self {
        // With a ping, so that the trust window is in force as it is for a real server.
        let backend = FnBackend::new(|| async { Ok(0) }).ping(|_| Box::pin(async { Ok(()) }));
        let builder = Self::builder(backend).max_size(size);
        builder.connect().await.unwrap()
    }

    async fn take(&self) -> impl Send {
        self.acquire().await.unwrap()
    }
}

pub type Asyncband = Arc<bounded::Pool<Nothing>>;

impl ManageObject for Nothing {
    type Object = u64;
    type Error = Infallible;

    async fn create(&self) -> Result<u64, Infallible> {
        Ok(0)
    }

    async fn is_recyclable(&self, _: &mut u64, _: &ObjectStatus) -> Result<(), Infallible> {
        Ok(())
    }
}

impl Pool for Asyncband {
    async fn open(size: usize) -> Self {
        bounded::Pool::new(bounded::PoolConfig::new(size), Nothing)
    }

    async fn take(&self) -> impl Send {
        let within_deadline = tokio::time::timeout(DEADLINE, self.get()).await;
        within_deadline.unwrap().unwrap()
    }
}

pub type Deadpool = deadpool::managed::Pool<Nothing>;

impl deadpool::managed::Manager for Nothing {
    type Type = u64;
    type Error = Infallible;

    async fn create(&self) -> Result<u64, Infallible> {
        Ok(0)
    }

    async fn recycle(&self, _: &mut u64, _: &Metrics) -> RecycleResult<Infallible> {
        Ok(())
    }
}

impl Pool for Deadpool {
    async fn open(size: usize) -> Self {
        let builder = Self::builder(Nothing).max_size(size);
        let builder = builder.runtime(deadpool::Runtime::Tokio1);
        builder.wait_timeout(Some(DEADLINE)).build().unwrap()
    }

    async fn take(&self) -> impl Send {
        self.get().await.unwrap()
    }
}

pub type Bb8 = bb8::Pool<Nothing>;

impl bb8::ManageConnection for Nothing {
    type Connection = u64;
    type Error = Infallible;

    async fn connect(&self) -> Result<u64, Infallible> {
        Ok(0)
    }

    async fn is_valid(&self, _: &mut u64) -> Result<(), Infallible> {
        Ok(())
    }

    fn has_broken(&self, _: &mut u64) -> bool {
        false
    }
}

impl Pool for Bb8 {
    async fn open(size: usize) -> Self {
        let builder = Self::builder().max_size(size as u32);
        builder.build(Nothing).await.unwrap()
    }

    async fn take(&self) -> impl Send {
        self.get().await.unwrap()
    }
}

pub type Mobc = mobc::Pool<Nothing>;

#[mobc::async_trait]
impl mobc::Manager for Nothing {
    type Connection = u64;
    type Error = Infallible;

    async fn connect(&self) -> Result<u64, Infallible> {
        Ok(0)
    }

    async fn check(&self, connection: u64) -> Result<u64, Infallible> {
        Ok(connection)
    }
}

impl Pool for Mobc {
    async fn open(size: usize) -> Self {
        let builder = Self::builder().max_open(size as u64);
        builder.max_idle(size as u64).build(Nothing)
    }

    async fn take(&self) -> impl Send {
        self.get().await.unwrap()
    }
}

impl r2d2::ManageConnection for Nothing {
    type Connection = u64;
    type Error = Infallible;

    fn connect(&self) -> Result<u64, Infallible> {
        Ok(0)
    }

    fn is_valid(&self, _: &mut u64) -> Result<(), Infallible> {
        Ok(())
    }

    fn has_broken(&self, _: &mut u64) -> bool {
        false
    }
}

pub fn r2d2(size: usize) -> r2d2::Pool<Nothing> {
    let builder = r2d2::Pool::builder().max_size(size as u32);
    builder.build(Nothing).unwrap()
}
