//! Limits the calls that run at once for each namespace, so that one whose calls hang holds up no other.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Each call needs a connection of its own, and a seat in the API server.
const MAX_CALLS_PER_NAMESPACE: usize = 8;
const MAX_CALLS: usize = 64;

pub struct NamespaceLimiter {
    namespaces: Mutex<HashMap<Box<str>, Weak<Semaphore>>>,
    all: Arc<Semaphore>,
}

impl Default for NamespaceLimiter {
    fn default() -> Self {
        Self { namespaces: Mutex::default(), all: Arc::new(Semaphore::new(MAX_CALLS)) }
    }
}

impl NamespaceLimiter {
    /// The permits are released when the result is dropped.
    pub async fn acquire(&self, namespace: &str) -> [Option<OwnedSemaphorePermit>; 2] {
        let own = {
            let mut namespaces = self.namespaces.lock();
            namespaces.get(namespace).and_then(Weak::upgrade).unwrap_or_else(|| {
                let own = Arc::new(Semaphore::new(MAX_CALLS_PER_NAMESPACE));
                namespaces.retain(|_, other| other.strong_count() > 0);
                namespaces.insert(namespace.into(), Arc::downgrade(&own));
                own
            })
        };
        [own.acquire_owned().await.ok(), self.all.clone().acquire_owned().await.ok()]
    }
}
