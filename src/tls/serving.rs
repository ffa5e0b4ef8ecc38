//! The certificate and the token that are being served, and the change from one set to the next.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::RwLock;
use rustls::{
    ServerConfig,
    server::{ClientHello, NoServerSessionStorage, ResolvesServerCert},
    sign::CertifiedKey,
};
use subtle::ConstantTimeEq;

use super::{SETTLE, identity::Identity, provider};

/// How long the token before this one still gets in.
const TOKEN_OVERLAP: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Credentials(RwLock<Option<Generations>>);

struct Generations {
    current: Identity,
    previous: Identity,
    changed: Instant,
}

impl Generations {
    /// A new certificate waits until the API servers have been given its CA.
    fn serving(&self) -> &Identity {
        if self.changed.elapsed() < SETTLE { &self.previous } else { &self.current }
    }
}

impl Credentials {
    /// Returns whether it differs from the one before.
    pub fn load(&self, current: Identity) -> bool {
        let mut slot = self.0.write();
        let previous = match &*slot {
            Some(loaded) if loaded.current.data() == current.data() => return false,
            Some(loaded) => loaded.serving().clone(),
            None => current.clone(),
        };
        *slot = Some(Generations { current, previous, changed: Instant::now() });
        true
    }

    pub fn is_loaded(&self) -> bool {
        self.0.read().is_some()
    }

    pub fn admits(&self, token: &str) -> bool {
        let is = |identity: &Identity| bool::from(identity.token.as_bytes().ct_eq(token.as_bytes()));
        self.0.read().as_ref().is_some_and(|loaded| {
            is(&loaded.current) || (is(&loaded.previous) && loaded.changed.elapsed() < TOKEN_OVERLAP)
        })
    }

    pub fn server_config(self: Arc<Self>) -> Result<ServerConfig, rustls::Error> {
        let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        let mut config = builder.with_no_client_auth().with_cert_resolver(self);
        config.alpn_protocols = vec![b"http/1.1".into()];
        // The API server never resumes a session.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(config)
    }
}

impl ResolvesServerCert for Credentials {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        Some(self.0.read().as_ref()?.serving().key.clone())
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Credentials")
    }
}
