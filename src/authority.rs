//! A certificate authority of Berth's own. One vouches for the API, and another for the hosts whose TLS the proxy opens.

use std::{fs, path::Path};

use anyhow::Result;
use berth_host::files::{private_folder, replace_file};
use rcgen::{
    BasicConstraints, Certificate, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use tokio_rustls::rustls::{
    ClientConfig, ConfigBuilder, ServerConfig, WantsVerifier, crypto::ring,
};

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    /// Its certificate, in PEM.
    pub certificate: String,
}

impl Authority {
    /// Reads `ca.crt` and `ca.key` in `folder`, or makes them. It blocks.
    pub fn open(folder: &Path, name: &str) -> Result<Self> {
        let [certificate, key] = ["ca.crt", "ca.key"].map(|file| folder.join(file));
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        if !certificate.exists() {
            let new = KeyPair::generate()?;
            private_folder(folder)?;
            replace_file(&key, new.serialize_pem().as_bytes(), 0o600)?;
            replace_file(
                &certificate,
                params.self_signed(&new)?.pem().as_bytes(),
                0o644,
            )?;
        }
        Ok(Self {
            issuer: Issuer::new(params, KeyPair::from_pem(&fs::read_to_string(key)?)?),
            certificate: fs::read_to_string(certificate)?,
        })
    }

    /// A server's certificate for these names or addresses, and its key. It does not expire.
    pub fn issue(&self, hosts: &[&str]) -> Result<(Certificate, KeyPair)> {
        let mut params =
            CertificateParams::new(hosts.iter().map(ToString::to_string).collect::<Vec<_>>())?;
        params.distinguished_name.push(DnType::CommonName, "Berth");
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python's strict checks need this.
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        Ok((params.signed_by(&key, &self.issuer)?, key))
    }
}

#[expect(
    deprecated,
    reason = "the other provider is a large C library, which every container would load"
)]
pub fn tls_server() -> Result<ConfigBuilder<ServerConfig, WantsVerifier>> {
    Ok(
        ServerConfig::builder_with_provider(ring::default_provider().into())
            .with_safe_default_protocol_versions()?,
    )
}

#[expect(deprecated, reason = "as for the server")]
pub fn tls_client() -> Result<ConfigBuilder<ClientConfig, WantsVerifier>> {
    Ok(
        ClientConfig::builder_with_provider(ring::default_provider().into())
            .with_safe_default_protocol_versions()?,
    )
}
