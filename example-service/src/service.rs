//! The service, which is the same on every backend. The pool's glue is marked `// pool`.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::{Path as FilePath, PathBuf};
use std::time::Duration;

use anyhow::Context;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use clap::Parser;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use serde::Deserialize;
use tokio::net::TcpListener;

use crate::millpond::{Error, ErrorKind, Pool, Settings}; // pool

/// How long requests in flight, and then the pool, get to finish at shutdown.
const GRACE: Duration = Duration::from_secs(10);

/// A bank with three accounts.
#[derive(Parser)]
struct Options {
    /// The database's URL, or an SQLite file.
    #[arg(long, env = "DATABASE_URL", hide_env_values = true)]
    database_url: String,
    /// A TOML file of pool settings. POOL_MAX_SIZE and the like take precedence.
    #[arg(long, env = "SETTINGS_FILE")]
    settings: Option<PathBuf>,
    /// The address to serve on.
    #[arg(long, env = "LISTEN", default_value = "127.0.0.1:3000")]
    listen: SocketAddr,
}

#[derive(Clone, Copy, Deserialize)]
pub(crate) struct Transfer {
    pub(crate) from: i32,
    pub(crate) to: i32,
    amount: NonZeroU32,
}

impl Transfer {
    /// What to add to each account, if these balances allow it. One order spares deadlocks.
    pub(crate) fn changes(self, from: Option<i64>, to: Option<i64>) -> Option<[(i32, i64); 2]> {
        let amount = i64::from(self.amount.get());
        let mut changes = [(self.from, -amount), (self.to, amount)];
        changes.sort();
        (from >= Some(amount) && to.is_some()).then_some(changes)
    }
}

#[tokio::main]
pub(crate) async fn run() -> anyhow::Result<()> {
    let options = Options::parse();
    tracing_subscriber::fmt().init();
    let metrics = install_recorder()?;

    let from_file = options.settings.as_deref().map(read_settings);
    let mut settings = from_file.transpose()?.unwrap_or_default(); // pool
    settings.merge(Settings::from_env("POOL_")?); // pool
    let db = crate::connect(&options.database_url, settings).await?; // pool
    crate::create_accounts(&db).await?;

    let app = Router::new()
        .route("/accounts/{id}", get(balance))
        .route("/transfers", post(transfer))
        .route("/healthz", get(health)) // pool
        .route("/metrics", get(async move || metrics.render()))
        .with_state(db.clone());
    serve(options.listen, app).await?;
    Ok(db.close(GRACE).await?) // pool
}

async fn balance(State(db): State<Pool>, Path(id): Path<i32>) -> Result<Response, Failure> {
    Ok(match crate::balance(&db, id).await? {
        Some(balance) => Json(balance).into_response(),
        None => (StatusCode::NOT_FOUND, "no such account").into_response(),
    })
}

async fn transfer(
    State(db): State<Pool>,
    Json(transfer): Json<Transfer>,
) -> Result<Response, Failure> {
    Ok(match crate::transfer(&db, transfer).await? {
        true => StatusCode::NO_CONTENT.into_response(),
        false => (StatusCode::CONFLICT, "no such account, or too little in it").into_response(),
    })
}

async fn health(State(db): State<Pool>) -> impl IntoResponse {
    let health = db.health().await; // pool
    let status = match health.is_up() {
        true => StatusCode::OK,
        false => StatusCode::SERVICE_UNAVAILABLE,
    };
    (status, health.to_string())
}

struct Failure(Error);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        use ErrorKind::{Busy, Disconnected, OutcomeUnknown, RolledBack, Unavailable}; // pool
        tracing::warn!(error = %self.0, "request failed");
        let try_again = (
            StatusCode::SERVICE_UNAVAILABLE,
            "nothing was done: try again",
        );
        let unknown = (
            StatusCode::BAD_GATEWAY,
            "this may have been done: check first",
        );
        match self.0.kind() {
            Busy | Unavailable | Disconnected | RolledBack => try_again.into_response(), // pool
            OutcomeUnknown => unknown.into_response(),                                   // pool
            _ => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
        }
    }
}

fn read_settings(path: &FilePath) -> anyhow::Result<Settings> {
    let read = || anyhow::Ok(toml::from_str(&std::fs::read_to_string(path)?)?); // pool
    read().with_context(|| format!("cannot read the settings in {}", path.display()))
}

fn install_recorder() -> anyhow::Result<PrometheusHandle> {
    let seconds = [
        1e-4, 2.5e-4, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0,
    ];
    let builder = PrometheusBuilder::new().with_recommended_naming(true);
    let handle = builder.set_buckets(&seconds)?.install_recorder()?;
    // Observations pile up in the recorder if nobody scrapes it.
    let recorder = handle.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            recorder.run_upkeep();
        }
    });
    Ok(handle)
}

/// Serves until told to stop, then lets the requests in flight finish.
async fn serve(address: SocketAddr, app: Router) -> anyhow::Result<()> {
    let listener = TcpListener::bind(address).await;
    let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
    let (stop, deadline) = (stop_signal()?, stop_signal()?);
    tracing::info!("listening on http://{}", listener.local_addr()?);
    tokio::select! {
        served = axum::serve(listener, app).with_graceful_shutdown(stop) => served?,
        () = async { deadline.await; tokio::time::sleep(GRACE).await } => {
            tracing::warn!("some requests did not finish in time");
        }
    }
    Ok(())
}

#[cfg(unix)]
fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

#[cfg(windows)]
fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(async move { interrupt.recv().await.unwrap_or_default() })
}
