//! The TLS handshake, through rustls.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::BoxFuture;
use millpond_core::Error;
use millpond_core::net::{Endpoint, invalid, read_tls_file};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, RootCertStore};
use tokio::sync::OnceCell;
use tokio_postgres::tls::{MakeTlsConnect, TlsConnect};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::verifier::{Trust, Verifier};
use super::{Mode, Roots, Tls, Version};
use crate::connect::transport::Wire;

pub(crate) type Encrypted = <MakeRustlsConnect as MakeTlsConnect<Wire>>::Stream;

/// Makes one handshake, if the driver asks for it.
pub(crate) struct Connector {
    /// With the server's name. `None` where there is no TLS.
    config: Option<(ClientConfig, String)>,
    handshook: Arc<AtomicBool>,
}

impl Tls {
    /// Reads the files afresh. `handshook` is set when the connector is used.
    pub(crate) async fn connector(
        &self,
        endpoint: &Endpoint,
        handshook: &Arc<AtomicBool>,
    ) -> Result<Connector, Error> {
        let config = match endpoint {
            Endpoint::Tcp { name, .. } if self.may_encrypt(endpoint) => {
                Some((self.client_config().await?, name.clone()))
            }
            _ => None,
        };
        let handshook = Arc::clone(handshook);
        Ok(Connector { config, handshook })
    }

    async fn client_config(&self) -> Result<ClientConfig, Error> {
        #[allow(
            deprecated,
            reason = "ring builds anywhere; a program may install another"
        )]
        let provider = (CryptoProvider::get_default().cloned())
            .unwrap_or_else(|| Arc::new(ring::default_provider()));
        let verifier = Verifier::new(self.trust().await?, &provider)?;
        let versions = [(Version::Tls12, &TLS12), (Version::Tls13, &TLS13)];
        let versions = versions.iter().filter(|(v, _)| self.versions.contains(v));
        let versions: Vec<_> = versions.map(|&(_, version)| version).collect();
        let builder = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&versions)
            .map_err(|cause| invalid("no TLS version is left").with_cause(cause))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match &self.identity {
            None => builder.with_no_client_auth(),
            Some((certificate, key)) => builder
                .with_client_auth_cert(
                    read_all("sslcert", certificate).await?,
                    read_key(key).await?,
                )
                .map_err(|cause| invalid("cannot use `sslcert` with `sslkey`").with_cause(cause))?,
        };
        config.enable_sni = self.sends_name;
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        Ok(config)
    }

    async fn trust(&self) -> Result<Option<Trust>, Error> {
        let mut store = RootCertStore::empty();
        let (store, pinned) = match &self.roots {
            Roots::Anyone => return Ok(None),
            Roots::System => (system_roots().await?, Vec::new()),
            Roots::File(path) => {
                let roots: Vec<CertificateDer<'_>> = read_all("sslrootcert", path).await?;
                store.add_parsable_certificates(roots.iter().cloned());
                (Arc::new(store), roots)
            }
        };
        Ok(Some(Trust {
            store,
            pinned,
            revocations: match &self.revocations {
                Some(path) => read_all("sslcrl", path).await?,
                None => Vec::new(),
            },
            checks_name: self.mode == Mode::VerifyFull,
        }))
    }
}

impl TlsConnect<Wire> for Connector {
    type Stream = Encrypted;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Encrypted>>;

    fn connect(self, stream: Wire) -> Self::Future {
        self.handshook.store(true, Ordering::Relaxed);
        Box::pin(async move {
            let (config, name) = self.config.ok_or(io::ErrorKind::Unsupported)?;
            let mut maker = MakeRustlsConnect::new(config);
            let Ok(connector) = MakeTlsConnect::<Wire>::make_tls_connect(&mut maker, &name);
            connector.connect(stream).await
        })
    }
}

/// Whether one side turned the other's TLS down, as opposed to the network failing.
pub(crate) fn is_refusal(error: &io::Error) -> bool {
    (error.get_ref()).is_some_and(|inner| inner.is::<rustls::Error>())
}

/// Reading them takes many milliseconds, so it is done once.
async fn system_roots() -> Result<Arc<RootCertStore>, Error> {
    static ROOTS: OnceCell<Arc<RootCertStore>> = OnceCell::const_new();
    let load = || async {
        let found = tokio::task::spawn_blocking(rustls_native_certs::load_native_certs).await;
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(found.map(|found| found.certs).unwrap_or_default());
        if store.is_empty() {
            return Err(invalid(
                "the system has no root certificates; install ca-certificates or set `sslrootcert`",
            ));
        }
        Ok(Arc::new(store))
    };
    ROOTS.get_or_try_init(load).await.cloned()
}

async fn read_all<T: PemObject + From<Vec<u8>>>(what: &str, path: &Path) -> Result<Vec<T>, Error> {
    let bytes = read_tls_file(what, path).await?;
    let unusable = || invalid(format!("{what} {} holds nothing usable", path.display()));
    match T::pem_slice_iter(&bytes).collect::<Result<Vec<_>, _>>() {
        Ok(items) if !items.is_empty() => Ok(items),
        Ok(_) if str::from_utf8(&bytes).is_err() => Ok(vec![bytes.into()]),
        // The parser's error may quote the file, which may also hold a key.
        _ => Err(unusable()),
    }
}

async fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>, Error> {
    let bytes = read_tls_file("sslkey", path).await?;
    let from_pem = PrivateKeyDer::from_pem_slice(&bytes).ok();
    from_pem.or_else(|| bytes.try_into().ok()).ok_or_else(|| {
        invalid(format!(
            "{} holds no private key; `sslcert` is the client's certificate and needs `sslkey`, \
             while the server's authority goes in `sslrootcert`",
            path.display()
        ))
    })
}
