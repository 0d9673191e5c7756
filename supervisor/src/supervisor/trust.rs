//! Has a run's programs trust Berth's authority, on top of all that they trusted before.

use std::{
    collections::BTreeMap,
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    io,
    path::{Path, PathBuf},
};

/// In memory, so it works on a full disk and is in no backup.
const FOLDER: &str = "/dev/shm/.berth-trust";

/// Each of these replaces its program's authorities.
const VARIABLES: [&str; 9] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "NODE_EXTRA_CA_CERTS",
];

/// Where Debian and Alpine, Fedora, SUSE and others keep theirs.
const USUAL_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// Points each of the variables in `env` at a copy of its bundle that ends in `authority`.
pub fn add(authority: &str, env: &mut BTreeMap<String, String>) -> io::Result<()> {
    let named = |variable: &str| {
        let path = env
            .get(variable)
            .cloned()
            .or_else(|| std::env::var(variable).ok());
        path.map(PathBuf::from).filter(|path| path.is_file())
    };
    let usual = named("SSL_CERT_FILE").or_else(|| {
        USUAL_BUNDLES
            .into_iter()
            .map(PathBuf::from)
            .find(|path| path.is_file())
    });
    let sources = VARIABLES.map(|variable| named(variable).or(usual.clone()));
    for (variable, source) in VARIABLES.into_iter().zip(sources) {
        let bundle = extended(source.as_deref(), authority)?;
        env.insert(variable.into(), bundle.display().to_string());
    }
    Ok(())
}

/// It is made once for each version of `source`.
fn extended(source: Option<&Path>, authority: &str) -> io::Result<PathBuf> {
    let version = source
        .map(fs::metadata)
        .transpose()?
        .map(|it| (it.len(), it.modified().ok()));
    let mut hasher = DefaultHasher::new();
    (source, version, authority).hash(&mut hasher);
    let path = Path::new(FOLDER).join(format!("{:016x}.pem", hasher.finish()));
    if !path.exists() {
        let before = match source {
            Some(source) => fs::read(source)?,
            None => mozillas_bundle().into_bytes(),
        };
        fs::create_dir_all(FOLDER)?;
        let partial = tempfile::NamedTempFile::new_in(FOLDER)?;
        fs::write(
            &partial,
            [&before, &b"\n"[..], authority.as_bytes()].concat(),
        )?;
        partial.persist(&path)?;
    }
    Ok(path)
}

/// In an image with no bundle, programs bring Mozilla's along.
fn mozillas_bundle() -> String {
    let roots = webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter();
    roots
        .map(|root| pem::encode(&pem::Pem::new("CERTIFICATE", root.to_vec())))
        .collect()
}
