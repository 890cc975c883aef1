//! Certificates made on the spot, and servers that present them.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, CertifiedIssuer, DnType,
    IsCa, KeyIdMethod, KeyPair, RevokedCertParams, SerialNumber, date_time_ymd,
};
use tempfile::TempDir;
use x509_cert::der::pem::LineEnding;
use x509_cert::der::{DecodePem, EncodePem};
use x509_cert::{Certificate, Version};

use crate::{Kind, Server, ServerBuilder};

/// A certificate authority, with a folder for the files that clients read.
#[derive(Debug)]
pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    folder: TempDir,
}

/// A certificate and its key, in PEM form.
#[derive(Clone, Debug)]
pub struct Identity {
    /// The certificate.
    pub certificate: String,
    /// The private key.
    pub key: String,
}

impl Identity {
    /// The same in X.509 version 1, which `openssl x509 -req` long made. It spoils the signature.
    #[must_use]
    pub fn as_version_1(&self) -> Self {
        let mut parsed = Certificate::from_pem(&self.certificate).expect("parse a certificate");
        parsed.tbs_certificate.version = Version::V1;
        parsed.tbs_certificate.extensions = None;
        Self {
            certificate: parsed.to_pem(LineEnding::LF).expect("write a certificate"),
            key: self.key.clone(),
        }
    }
}

/// The serial number of every certificate that is not an authority's.
const SERIAL: u64 = 2;

impl Authority {
    /// An authority with this common name.
    pub fn new(name: &str) -> Self {
        let mut params = params(name, &[]);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self {
            issuer: CertifiedIssuer::self_signed(params, key()).expect("sign a certificate"),
            folder: tempfile::tempdir().expect("create a temporary folder"),
        }
    }

    /// The authority's own certificate and key: what `openssl req -x509` makes.
    pub fn identity(&self) -> Identity {
        Identity {
            certificate: self.issuer.pem(),
            key: self.issuer.key().serialize_pem(),
        }
    }

    /// A certificate with a common name and any alternative names.
    pub fn issue(&self, name: &str, alternatives: &[&str]) -> Identity {
        self.sign(params(name, alternatives))
    }

    /// A certificate for `name` that has run out.
    pub fn issue_expired(&self, name: &str) -> Identity {
        let mut params = params(name, &[name]);
        params.not_after = date_time_ymd(2001, 1, 1);
        self.sign(params)
    }

    /// A revocation list of all that this authority has issued, or of nothing.
    pub fn revocation_list(&self, revokes: bool) -> String {
        let revoked = revokes.then(|| RevokedCertParams {
            serial_number: SERIAL.into(),
            revocation_time: date_time_ymd(2001, 1, 1),
            reason_code: None,
            invalidity_date: None,
        });
        let list = CertificateRevocationListParams {
            this_update: date_time_ymd(2001, 1, 1),
            next_update: date_time_ymd(2200, 1, 1),
            crl_number: 1.into(),
            issuing_distribution_point: None,
            revoked_certs: revoked.into_iter().collect(),
            key_identifier_method: KeyIdMethod::Sha256,
        };
        let list = list.signed_by(&self.issuer).and_then(|list| list.pem());
        list.expect("sign a revocation list")
    }

    /// Writes a private file for clients, and returns its path.
    pub fn file(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        let path = self.folder.path().join(name);
        fs::create_dir_all(path.parent().expect("it is in the folder")).expect("create a folder");
        fs::write(&path, contents).expect("write a file");
        fs::set_permissions(&path, Permissions::from_mode(0o600)).expect("make the file private");
        path.display().to_string()
    }

    /// The path of the authority's certificate.
    pub fn root_file(&self) -> String {
        self.file("root.pem", self.issuer.pem())
    }

    /// The folder of the files.
    pub fn folder(&self) -> &std::path::Path {
        self.folder.path()
    }

    /// A server that presents `identity` and trusts this authority's clients, or one without TLS.
    pub fn server(&self, kind: Kind, identity: Option<&Identity>) -> ServerBuilder {
        let builder = Server::builder(kind);
        let Some(identity) = identity else {
            return match kind {
                Kind::Postgres => builder,
                Kind::Mysql => builder.option("tls-version", ""),
            };
        };
        let (builder, options) = match kind {
            Kind::Postgres => (
                builder.option("ssl", "on"),
                ["ssl_cert_file", "ssl_key_file", "ssl_ca_file"],
            ),
            Kind::Mysql => (builder, ["ssl-cert", "ssl-key", "ssl-ca"]),
        };
        let contents = [&identity.certificate, &identity.key, &self.issuer.pem()];
        (options.into_iter().zip(contents)).fold(builder, |builder, (option, contents)| {
            (builder.file(option, contents.as_str())).option(option, format!("{{folder}}/{option}"))
        })
    }

    /// Four servers for `127.0.0.1`, each with a word for its certificate: "good", "wrong name",
    /// "untrusted" and "no TLS".
    pub async fn four_servers(&self, kind: Kind) -> Vec<(&'static str, Server)> {
        let here = ["127.0.0.1"];
        let identities = [
            ("good", Some(self.issue("server", &here))),
            ("wrong name", Some(self.issue("other", &["other.invalid"]))),
            (
                "untrusted",
                Some(Self::new("stranger").issue("server", &here)),
            ),
            ("no TLS", None),
        ];
        let mut servers = Vec::new();
        for (word, identity) in identities {
            servers.push((word, self.server(kind, identity.as_ref()).start().await));
        }
        servers
    }

    fn sign(&self, mut params: CertificateParams) -> Identity {
        params.serial_number = Some(SerialNumber::from(SERIAL));
        let key = key();
        let certificate = params.signed_by(&key, &self.issuer);
        Identity {
            certificate: certificate.expect("sign a certificate").pem(),
            key: key.serialize_pem(),
        }
    }
}

fn params(name: &str, alternatives: &[&str]) -> CertificateParams {
    let alternatives: Vec<_> = alternatives.iter().map(|&name| name.to_owned()).collect();
    let mut params = CertificateParams::new(alternatives).expect("the names are valid");
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

fn key() -> KeyPair {
    KeyPair::generate().expect("generate a key")
}
