//! Polls the pod's work until it is done.

use std::{cell::RefCell, time::Duration};

use anyhow::{Result, anyhow};
use http_body_util::BodyExt;
use hyper::{Method, Response, body::Incoming};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{connections::ConnectionCounter, localhost, metric::Sum};
use crate::config::wait_for::Work;

const CHECK_TIMEOUT: Duration = Duration::from_secs(10);
/// The first check gets this long even if the deadline has passed, so that an idle pod is not reported as busy.
const FIRST_CHECK_MIN_TIMEOUT: Duration = Duration::from_secs(1);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(150);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(300);
const LOG_INTERVAL: Duration = Duration::from_secs(5);
const MAX_COUNTED_CONNECTIONS: usize = 100;

/// Returns whether all of `work` was done by `deadline`. `pending_work` keeps the last description of what remained.
pub async fn wait_until_done(
    work: &[Work],
    ports: &[u16],
    deadline: Instant,
    pending_work: &RefCell<Option<String>>,
) -> bool {
    let mut counter = ConnectionCounter::new(ports);
    let (mut logged_line, mut next_log_at) = (None, Instant::now());
    let mut check_deadline = deadline.max(Instant::now() + FIRST_CHECK_MIN_TIMEOUT);
    loop {
        let check_started_at = Instant::now();
        // Only the log and the final report need a count: one connection is enough to go on waiting.
        let is_log_due = check_started_at >= next_log_at;
        let needs_count = is_log_due || check_started_at + 2 * MAX_POLL_INTERVAL >= deadline;
        let count_limit = if needs_count { MAX_COUNTED_CONNECTIONS } else { 1 };
        let Ok(pending) = timeout_at(check_deadline, find_pending_work(work, &mut counter, count_limit)).await else {
            pending_work.borrow_mut().get_or_insert_with(|| "the check of the work got no response".into());
            return false;
        };
        let Some(line) = pending else { return true };
        pending_work.replace(Some(line.clone()));
        if is_log_due {
            if logged_line.as_ref() != Some(&line) {
                tracing::info!("{line}");
            }
            (logged_line, next_log_at) = (Some(line), check_started_at + LOG_INTERVAL);
        }
        // Costly checks run less often, and the jitter keeps them out of phase with the kubelet's probes.
        let interval = (check_started_at.elapsed() * 4).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL);
        if timeout_at(deadline, sleep(interval + Duration::from_millis(fastrand::u64(..50)))).await.is_err() {
            return false;
        }
        check_deadline = deadline;
    }
}

/// Describes the first work that is not done. Work that cannot be checked counts as not done.
async fn find_pending_work(work: &[Work], counter: &mut ConnectionCounter<'_>, count_limit: usize) -> Option<String> {
    for item in work {
        let result = timeout(CHECK_TIMEOUT, check_work(item, counter, count_limit)).await;
        match result.unwrap_or_else(|_| Err(anyhow!("no response in {CHECK_TIMEOUT:?}"))) {
            Ok(None) => {}
            Ok(pending) => return pending,
            Err(error) => return Some(format!("cannot check {item}: {error:#}")),
        }
    }
    None
}

/// Returns `None` if `work` is done, which includes a URL whose port refuses the connection.
async fn check_work(work: &Work, counter: &mut ConnectionCounter<'_>, count_limit: usize) -> Result<Option<String>> {
    Ok(match work {
        Work::Connections => counter.describe_open_connections(count_limit).await?,
        Work::Idle(url) => {
            let read = async |response| Ok(localhost::read_status(response).await);
            let status = localhost::send_request(Method::GET, url, read).await?;
            status.filter(|status| !status.is_success()).map(|status| format!("{url} answers {}", status.as_u16()))
        }
        Work::Metric { url, name } => {
            let read = async |response| sum_metric(name, response).await;
            let sum = localhost::send_request(Method::GET, url, read).await?;
            sum.filter(|sum| *sum != 0.0).map(|sum| format!("{name} is {sum} on :{}", url.port))
        }
    })
}

async fn sum_metric(name: &str, mut response: Response<Incoming>) -> Result<f64> {
    if !response.status().is_success() {
        return Err(anyhow!("it answers {}", localhost::read_status(response).await.as_u16()));
    }
    let mut sum = Sum::new(name);
    while let Some(frame) = response.frame().await {
        sum.feed(frame?.data_ref().map_or(&[], |data| data))?;
    }
    Ok(sum.finish()?)
}
