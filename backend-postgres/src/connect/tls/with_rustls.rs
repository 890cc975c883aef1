//! The TLS handshake, through rustls.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::BoxFuture;
use millpond_core::Error;
pub(crate) use millpond_core::net::tls::refusal;
use millpond_core::net::tls::{Certificate, items_in, key_in, read_tls_file};
use millpond_core::net::{Endpoint, invalid};
use rustls::ClientConfig;
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use tokio::sync::OnceCell;
use tokio_postgres::tls::{MakeTlsConnect, TlsConnect};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::verifier::{Trust, Verifier, readable};
use super::{Mode, Roots, Tls, Version};
use crate::connect::plaintext::Plaintext;
use crate::connect::transport::Wire;

pub(crate) type Encrypted = Plaintext<<MakeRustlsConnect as MakeTlsConnect<Wire>>::Stream>;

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
            Endpoint::Tcp { name, address } if self.may_encrypt(endpoint) => {
                // The resolver knows names that TLS does not, such as `127.1`.
                let name = match ServerName::try_from(name.as_str()) {
                    Err(_) if self.mode != Mode::VerifyFull => address.ip().to_string(),
                    _ => name.clone(),
                };
                Some((self.client_config().await?, name))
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
        let verifier = Verifier {
            trust: self.trust().await?,
            provider: Arc::clone(&provider),
        };
        let versions = [(Version::Tls12, &TLS12), (Version::Tls13, &TLS13)];
        let versions = versions.iter().filter(|(v, _)| self.versions.contains(v));
        let versions: Vec<_> = versions.map(|&(_, version)| version).collect();
        let builder = ClientConfig::builder_with_provider(Arc::clone(&provider))
            .with_protocol_versions(&versions)
            .map_err(|cause| invalid("no TLS version is left").with_cause(cause))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match &self.identity {
            None => builder.with_no_client_auth(),
            Some((certificate, key)) => {
                let identity = read_identity(certificate, key, &provider).await?;
                builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity)))
            }
        };
        config.enable_sni = self.sends_name;
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        Ok(config)
    }

    async fn trust(&self) -> Result<Option<Trust>, Error> {
        let known = match &self.roots {
            Roots::Anyone => return Ok(None),
            Roots::System => system_roots().await?,
            Roots::File(path) => parse_all(&read_all("sslrootcert", path).await?),
        };
        Ok(Some(Trust {
            known,
            revocations: match &self.revocations {
                Some(path) => read_all("sslcrl", path).await?,
                None => Vec::new(),
            },
            checks_name: self.mode == Mode::VerifyFull,
        }))
    }
}

impl TlsConnect<Plaintext<Wire>> for Connector {
    type Stream = Encrypted;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Encrypted>>;

    fn connect(self, plain: Plaintext<Wire>) -> Self::Future {
        self.handshook.store(true, Ordering::Relaxed);
        Box::pin(async move {
            let (config, name) = self.config.ok_or(io::ErrorKind::Unsupported)?;
            let mut maker = MakeRustlsConnect::new(config);
            let Ok(connector) = MakeTlsConnect::<Wire>::make_tls_connect(&mut maker, &name);
            Ok(Plaintext::new(
                connector.connect(plain.stream).await?,
                plain.parameters,
                plain.meter,
            ))
        })
    }
}

/// Reading them takes many milliseconds, so it is done once.
async fn system_roots() -> Result<Arc<[Certificate]>, Error> {
    static ROOTS: OnceCell<Arc<[Certificate]>> = OnceCell::const_new();
    let load = || async {
        let read = || parse_all(&rustls_native_certs::load_native_certs().certs);
        let roots = tokio::task::spawn_blocking(read).await.unwrap_or_default();
        if roots.is_empty() {
            return Err(invalid(
                "the system has no root certificates; install ca-certificates or set `sslrootcert`",
            ));
        }
        Ok(roots)
    };
    ROOTS.get_or_try_init(load).await.cloned()
}

/// One odd certificate in a bundle does not spoil the rest.
fn parse_all(certificates: &[CertificateDer<'_>]) -> Arc<[Certificate]> {
    certificates.iter().flat_map(Certificate::parse).collect()
}

async fn read_all<T: PemObject + From<Vec<u8>>>(what: &str, path: &Path) -> Result<Vec<T>, Error> {
    let bytes = read_tls_file(what, path).await?;
    items_in(&format!("{what} {}", path.display()), &bytes)
}

async fn read_identity(
    certificate: &Path,
    key: &Path,
    provider: &CryptoProvider,
) -> Result<CertifiedKey, Error> {
    let chain: Vec<CertificateDer<'_>> = read_all("sslcert", certificate).await?;
    let key = key_in(&read_tls_file("sslkey", key).await?).ok_or_else(|| {
        invalid(format!(
            "{} holds no private key; `sslcert` is the client's certificate and needs `sslkey`, \
             while the server's authority goes in `sslrootcert`",
            key.display()
        ))
    })?;
    let checked = CertifiedKey::from_der(vec![readable(&chain[0])], key, provider)
        .map_err(|cause| invalid("cannot use `sslcert` with `sslkey`").with_cause(cause))?;
    Ok(CertifiedKey::new(chain, checked.key))
}
