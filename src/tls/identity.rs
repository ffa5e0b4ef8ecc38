//! What the certificate Secret holds: a CA, a serving certificate with its key, and the token.

use std::{
    collections::BTreeMap, fs, io::Write, os::unix::fs::OpenOptionsExt, path::Path, sync::Arc, time::SystemTime,
};

use chrono::TimeDelta;
use k8s_openapi::ByteString;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use rustls::{
    RootCertStore,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    sign::CertifiedKey,
};

use super::{TOKEN_BYTES, provider, random_hex};
use crate::model::Time;

type Data = BTreeMap<String, ByteString>;

const CA: &str = "ca.crt";
const CERTIFICATE: &str = "tls.crt";
const KEY: &str = "tls.key";
const TOKEN: &str = "token";
/// Lets an API server whose clock is behind accept a new certificate.
const BACKDATE: TimeDelta = TimeDelta::hours(1);

/// No variant carries key material, so all are safe to log.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("its {0} is missing or unreadable")]
    Unreadable(&'static str),
    #[error("its certificate is not usable: {0}")]
    Unusable(#[from] rustls::Error),
    #[error("cannot issue a certificate: {0}")]
    Issue(#[from] rcgen::Error),
}

/// A whole, checked set. It has no `Debug`, so that it cannot be logged by accident.
#[derive(Clone)]
pub struct Identity {
    data: Data,
    pub token: String,
    pub key: Arc<CertifiedKey>,
    pub expires: Time,
}

impl Identity {
    /// Checks that the key fits the certificate, and that the CA vouches for it as `host` now.
    pub fn read(data: &Data, host: &str) -> Result<Self, Error> {
        let token = token(data).ok_or(Error::Unreadable(TOKEN))?;
        let chain = certificates(data, CERTIFICATE)?;
        let private = PrivateKeyDer::from_pem_slice(field(data, KEY)).map_err(|_| Error::Unreadable(KEY))?;
        let key = CertifiedKey::from_der(chain, private, &provider())?;
        let leaf = key.end_entity_cert()?;

        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates(data, CA)?);
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider())
            .build()
            .map_err(|_| Error::Unreadable(CA))?;
        let name = ServerName::try_from(host).map_err(|_| Error::Unreadable("host name"))?;
        verifier.verify_server_cert(leaf, &key.cert[1..], &name, &[], UnixTime::now())?;

        let (_, parsed) = x509_parser::parse_x509_certificate(leaf).map_err(|_| Error::Unreadable(CERTIFICATE))?;
        let expires = Time::from_timestamp(parsed.validity().not_after.timestamp(), 0).unwrap_or_default();
        let data =
            [CA, CERTIFICATE, KEY, TOKEN].map(|name| (name.to_owned(), ByteString(field(data, name).into()))).into();
        Ok(Self { data, token, key: Arc::new(key), expires })
    }

    /// Issues a new CA and certificate. The CA's key is dropped, so there is none to steal.
    /// The token in `stored` is kept if it is sound.
    pub fn issue(stored: &Data, host: &str, lifetime: TimeDelta, now: Time) -> Result<Self, Error> {
        let params = |names: Vec<String>, subject: String| {
            let mut params = CertificateParams::new(names)?;
            params.distinguished_name.push(DnType::CommonName, subject);
            params.not_before = SystemTime::from(now - BACKDATE).into();
            params.not_after = SystemTime::from(now + lifetime).into();
            Ok::<_, rcgen::Error>(params)
        };
        let mut authority = params(Vec::new(), format!("gracedelete CA {}", now.timestamp_micros()))?;
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;

        let (mut leaf, key) = (params(vec![host.into()], "gracedelete".into())?, KeyPair::generate()?);
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        leaf.use_authority_key_identifier_extension = true;
        let issued =
            [(CA, authority.pem()), (CERTIFICATE, leaf.signed_by(&key, &authority)?.pem()), (KEY, key.serialize_pem())];
        Self::adopt(issued.map(|(name, pem)| (name.to_owned(), ByteString(pem.into()))).into(), stored, host)
    }

    /// Takes the certificate from `source`, and the token from `stored` if it is sound.
    pub fn adopt(mut source: Data, stored: &Data, host: &str) -> Result<Self, Error> {
        let token = token(stored).map_or_else(random_hex, Ok)?;
        source.insert(TOKEN.into(), ByteString(token.into()));
        Self::read(&source, host)
    }

    pub fn data(&self) -> &Data {
        &self.data
    }

    pub fn ca(&self) -> &[u8] {
        field(&self.data, CA)
    }

    /// Writes one file for each of the Secret's keys, readable only by their owner.
    pub fn save(&self, directory: &Path) -> std::io::Result<()> {
        fs::create_dir_all(directory)?;
        self.data.iter().try_for_each(|(name, value)| {
            let mut options = fs::OpenOptions::new();
            options.write(true).create(true).truncate(true).mode(0o600).open(directory.join(name))?.write_all(&value.0)
        })
    }
}

fn field<'a>(data: &'a Data, name: &str) -> &'a [u8] {
    data.get(name).map_or(&[], |value| &value.0)
}

fn certificates(data: &Data, name: &'static str) -> Result<Vec<CertificateDer<'static>>, Error> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(field(data, name)).collect();
    all.ok().filter(|all| !all.is_empty()).ok_or(Error::Unreadable(name))
}

/// Lower-case hex, as each segment of a webhook's path must be a DNS name.
fn token(data: &Data) -> Option<String> {
    let bytes = hex::decode(field(data, TOKEN).trim_ascii()).ok()?;
    (bytes.len() == TOKEN_BYTES).then(|| hex::encode(bytes))
}
