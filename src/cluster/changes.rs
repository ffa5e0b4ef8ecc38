//! Notifications of changes to the cache. A subscriber that falls behind costs a fixed amount of memory.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::{
    broadcast::{self, error::TryRecvError},
    watch,
};

use crate::model::pod::Pod;

const BUFFER_SIZE: usize = 1024;

#[derive(Clone, Debug)]
pub enum Changed {
    /// `before` is `None` if the pod is new to the cache.
    Pod { before: Option<Arc<Pod>>, pod: Arc<Pod> },
    /// The pod is gone, or no longer matches the watch.
    PodGone(Arc<Pod>),
    /// A workload, a Service or a budget in this namespace.
    Within(Arc<str>),
    /// The taints or the capacity type of this node.
    Node(Arc<str>),
    /// A namespace's labels, or the webhook's scope.
    OptIn,
    /// The subscriber has missed changes, and must assume that anything has changed.
    Overflow,
}

pub(super) struct Notifier {
    all: broadcast::Sender<Changed>,
    by_pod_uid: Mutex<HashMap<Box<str>, watch::Sender<Option<Changed>>>>,
}

pub struct Subscription(broadcast::Receiver<Changed>);

/// The latest change of one pod, or `None` before the first.
pub type PodSubscription = watch::Receiver<Option<Changed>>;

impl Default for Notifier {
    fn default() -> Self {
        Self { all: broadcast::Sender::new(BUFFER_SIZE), by_pod_uid: Mutex::default() }
    }
}

impl Notifier {
    pub fn subscribe(&self) -> Subscription {
        Subscription(self.all.subscribe())
    }

    pub fn subscribe_to_pod(&self, uid: &str) -> PodSubscription {
        let mut senders = self.by_pod_uid.lock();
        senders.retain(|_, sender| !sender.is_closed());
        senders.entry(uid.into()).or_default().subscribe()
    }

    pub fn publish(&self, changed: Changed) {
        if let Changed::Pod { pod, .. } | Changed::PodGone(pod) = &changed
            && let Some(sender) = self.by_pod_uid.lock().get(&pod.uid)
        {
            sender.send_replace(Some(changed.clone()));
        }
        // This fails only if nobody has subscribed.
        let _ = self.all.send(changed);
    }
}

impl Subscription {
    /// The cache outlives its subscribers, so the only error is a full buffer.
    pub async fn receive(&mut self) -> Changed {
        self.0.recv().await.unwrap_or(Changed::Overflow)
    }

    /// The changes that have arrived already.
    pub fn drain(&mut self) -> impl Iterator<Item = Changed> {
        std::iter::from_fn(|| match self.0.try_recv() {
            Err(TryRecvError::Lagged(_)) => Some(Changed::Overflow),
            received => received.ok(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subscriber_that_falls_behind_gets_an_overflow_and_a_bounded_backlog() {
        let (notifier, pod) = (Notifier::default(), Arc::new(Pod::default()));
        let (mut subscription, _pod_subscription) = (notifier.subscribe(), notifier.subscribe_to_pod(&pod.uid));
        (0..100 * BUFFER_SIZE).for_each(|_| notifier.publish(Changed::PodGone(pod.clone())));
        assert_eq!(Arc::strong_count(&pod), BUFFER_SIZE + 2);
        let backlog: Vec<_> = subscription.drain().collect();
        assert!(matches!(backlog[0], Changed::Overflow));
        assert_eq!(backlog.len(), BUFFER_SIZE + 1);
    }
}
