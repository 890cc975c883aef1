//! Judges a server's certificate as libpq does.
//!
//! The chain is left to rustls. Its rules are the web's, though, and refuse what PostgreSQL's manual
//! has people make: a self-signed certificate that is its own root, and a name that stands only in
//! the common name.

use std::sync::Arc;

use millpond_core::Error;
use millpond_core::net::invalid;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme};
use x509_cert::Certificate;
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

/// What a certificate is held against.
pub(super) struct Trust {
    pub(super) store: Arc<RootCertStore>,
    /// Certificates that the server may present as they are.
    pub(super) pinned: Vec<CertificateDer<'static>>,
    pub(super) revocations: Vec<CertificateRevocationListDer<'static>>,
    pub(super) checks_name: bool,
}

#[derive(Debug)]
pub(super) struct Verifier {
    /// `None` accepts any certificate.
    chain: Option<Arc<WebPkiServerVerifier>>,
    pinned: Vec<CertificateDer<'static>>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    pub(super) fn new(trust: Option<Trust>, provider: &Arc<CryptoProvider>) -> Result<Self, Error> {
        let mut verifier = Self {
            chain: None,
            pinned: Vec::new(),
            checks_name: false,
            algorithms: provider.signature_verification_algorithms,
        };
        if let Some(trust) = trust {
            // Only the chain's verifier reads revocation lists, so nothing may go around it.
            if trust.revocations.is_empty() {
                verifier.pinned = trust.pinned;
            }
            let chain = WebPkiServerVerifier::builder_with_provider(trust.store, provider.clone())
                .with_crls(trust.revocations)
                .enforce_revocation_expiration()
                .build()
                .map_err(|e| invalid("cannot use `sslrootcert` or `sslcrl`").with_cause(e))?;
            verifier.chain = Some(chain);
            verifier.checks_name = trust.checks_name;
        }
        Ok(verifier)
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(chain) = &self.chain else {
            return Ok(ServerCertVerified::assertion());
        };
        // Both ways look at the name last, so an error about it vouches for all the rest.
        let verdict = if self.pinned.contains(certificate) {
            verify_pinned(certificate, name, now)
        } else {
            (chain.verify_server_cert(certificate, intermediates, name, ocsp, now)).map(drop)
        };
        match verdict {
            Err(rustls::Error::InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
            )) if !self.checks_name || common_name_matches(certificate, name) => {}
            verdict => verdict?,
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        // rustls cannot find the key in a version 1 certificate, which `openssl x509 -req` makes.
        let key = parse(certificate).ok();
        match key.and_then(|parsed| parsed.tbs_certificate.subject_public_key_info.to_der().ok()) {
            Some(key) => crypto::verify_tls13_signature_with_raw_key(
                message,
                &key.into(),
                signature,
                &self.algorithms,
            ),
            None => {
                crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
            }
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn verify_pinned(
    certificate: &CertificateDer<'_>,
    name: &ServerName<'_>,
    now: UnixTime,
) -> Result<(), rustls::Error> {
    let validity = parse(certificate)?.tbs_certificate.validity;
    if now.as_secs() < validity.not_before.to_unix_duration().as_secs() {
        return Err(CertificateError::NotValidYet.into());
    }
    if now.as_secs() > validity.not_after.to_unix_duration().as_secs() {
        return Err(CertificateError::Expired.into());
    }
    let parsed = ParsedCertificate::try_from(certificate);
    let parsed = parsed.map_err(|_| CertificateError::NotValidForName)?;
    rustls::client::verify_server_name(&parsed, name)
}

/// The common name counts only if no alternative name is of the host's kind.
fn common_name_matches(certificate: &CertificateDer<'_>, name: &ServerName<'_>) -> bool {
    let Ok(certificate) = parse(certificate).map(|parsed| parsed.tbs_certificate) else {
        return false;
    };
    let is_ip = matches!(name, ServerName::IpAddress(_));
    let is_of_its_kind = |other: &GeneralName| match other {
        GeneralName::DnsName(_) => !is_ip,
        GeneralName::IpAddress(_) => is_ip,
        _ => false,
    };
    match certificate.get::<SubjectAltName>() {
        Ok(Some((_, others))) if others.0.iter().any(is_of_its_kind) => return false,
        Ok(_) => {}
        Err(_) => return false,
    }
    let mut attributes = certificate.subject.0.iter().flat_map(|part| part.0.iter());
    let Some(common) = attributes.find(|attribute| attribute.oid == COMMON_NAME) else {
        return false;
    };
    let name = name.to_str();
    match (common.value.value(), name.split_once('.')) {
        ([b'*', b'.', domain @ ..], Some((_, parent))) if !is_ip => {
            domain.eq_ignore_ascii_case(parent.as_bytes())
        }
        (common, _) => common.eq_ignore_ascii_case(name.as_bytes()),
    }
}

fn parse(certificate: &CertificateDer<'_>) -> Result<Certificate, CertificateError> {
    Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding)
}
