//! The timeline of a pod's shutdown: when `notify` is sent, and when each container's hook is answered.

use std::{cell::RefCell, time::Duration};

use futures::future::{join, join_all};
use tokio::{
    sync::SetOnce,
    time::{Instant, sleep, sleep_until, timeout_at},
};

use super::{
    localhost,
    report::{WaitOutcome, WaitReport},
    work,
};
use crate::config::wait_for::{LocalUrl, NOTIFY_TIMEOUT, OWN_HOOK_TIMEOUT, Work};

pub struct Shutdown {
    drain_delay: Duration,
    deadline: Duration,
    /// Set by the sidecar's own hook.
    pod_terminating: SetOnce<()>,
    /// Set once a container's hook has been called too. The own hook alone also runs when a Job's pod completes.
    started_at: SetOnce<Instant>,
    pending_work: RefCell<Option<String>>,
    final_report: SetOnce<WaitReport>,
}

impl Shutdown {
    pub fn new(drain_delay: Duration, deadline: Duration) -> Self {
        Self {
            drain_delay,
            deadline: deadline.max(drain_delay),
            pod_terminating: SetOnce::new(),
            started_at: SetOnce::new(),
            pending_work: RefCell::default(),
            final_report: SetOnce::new(),
        }
    }

    pub fn mark_pod_terminating(&self) {
        let _ = self.pod_terminating.set(());
    }

    /// Returns when `container` may receive SIGTERM. `extra_delay` keeps it running after the other containers.
    pub async fn hold_container(&self, container: &str, extra_delay: Duration) {
        let called_at = Instant::now();
        let own_hook_deadline = called_at + self.drain_delay.max(OWN_HOOK_TIMEOUT);
        if timeout_at(own_hook_deadline, self.pod_terminating.wait()).await.is_ok() {
            let _ = self.started_at.set(Instant::now());
            self.final_report.wait().await;
        } else {
            tracing::info!(container, "not waiting for work: the pod is not terminating, so this is a restart");
        }
        sleep(extra_delay).await;
    }

    /// Runs the pod's one wait, from the moment that both kinds of hook have been called.
    pub async fn run(&self, notify_urls: &[LocalUrl], work: &[Work], ports: &[u16]) {
        let started_at = *self.started_at.wait().await;
        tracing::info!("the pod is terminating; SIGTERM follows in {:?} to {:?}", self.drain_delay, self.deadline);
        let notify_timeout = self.deadline.clamp(OWN_HOOK_TIMEOUT, NOTIFY_TIMEOUT);
        let notifications = join_all(notify_urls.iter().map(|url| send_notification(url, notify_timeout)));
        // Work can still arrive during the drain delay, so an idle moment in it proves nothing.
        join(notifications, sleep_until(started_at + self.drain_delay)).await;
        let outcome = match work::wait_until_done(work, ports, started_at + self.deadline, &self.pending_work).await {
            true => WaitOutcome::Completed,
            false => WaitOutcome::DeadlineExceeded,
        };
        let report = self.describe_outcome(outcome, started_at);
        tracing::info!("{report}");
        let _ = self.final_report.set(report);
    }

    /// Returns how the wait ended, or `None` if no work has been checked.
    pub fn build_report(&self) -> Option<WaitReport> {
        self.final_report.get().cloned().or_else(|| {
            let report = self.describe_outcome(WaitOutcome::GracePeriodExpired, *self.started_at.get()?);
            report.pending_work.is_some().then_some(report)
        })
    }

    fn describe_outcome(&self, outcome: WaitOutcome, started_at: Instant) -> WaitReport {
        let pending_work = self.pending_work.borrow().clone();
        WaitReport { outcome, elapsed_seconds: started_at.elapsed().as_secs(), pending_work }
    }
}

/// Sends one POST. A failure is logged and does not change the wait.
async fn send_notification(url: &LocalUrl, timeout: Duration) {
    let request =
        localhost::send_request(hyper::Method::POST, url, async |response| Ok(localhost::read_status(response).await));
    match tokio::time::timeout(timeout, request).await {
        Ok(Ok(Some(status))) if status.is_success() => tracing::info!("notified {url}: {status}"),
        Ok(Ok(Some(status))) => tracing::warn!("cannot notify {url}: {status}"),
        Ok(Ok(None)) => tracing::warn!("cannot notify {url}: connection refused"),
        Ok(Err(error)) => tracing::warn!("cannot notify {url}: {error:#}"),
        Err(_) => tracing::warn!("cannot notify {url}: no response in {timeout:?}"),
    }
}
