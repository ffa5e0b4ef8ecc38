//! A round-robin load balancer that learns of each backend change late, and the requests that it sends.
//!
//! The end-to-end tests use it too, with another transport.

use std::{cell::RefCell, collections::VecDeque, pin::pin, time::Duration};

use anyhow::{Context, Result};
use futures::{StreamExt, stream::FuturesUnordered};
use serde_json::Value;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep};

const WARM_UP_INTERVAL: Duration = Duration::from_millis(100);
/// Consecutive successes before the measurement starts.
const WARM_UP_REQUEST_COUNT: usize = 50;

pub struct Load<List, Request> {
    pub list_backends: List,
    pub send_request: Request,
    pub poll_interval: Duration,
    pub request_interval: Duration,
    /// No request starts while this many are unanswered.
    pub max_in_flight: usize,
    /// The time from listing backends to using that list.
    pub lag: Duration,
    /// A new cloud load balancer takes minutes to answer.
    pub warm_up_timeout: Duration,
}

#[derive(Default)]
pub struct LoadReport {
    pub sent_count: usize,
    /// One for each dropped request.
    pub errors: Vec<anyhow::Error>,
}

/// Backend lists, each with the time from which it is used.
#[derive(Default)]
struct BackendSchedule(RefCell<VecDeque<(Instant, Vec<String>)>>);

impl BackendSchedule {
    fn select_backend(&self, request_index: usize) -> Option<String> {
        let mut lists = self.0.borrow_mut();
        while lists.get(1).is_some_and(|(start_time, _)| *start_time <= Instant::now()) {
            lists.pop_front();
        }
        let (_, backends) = lists.front()?;
        backends.get(request_index.checked_rem(backends.len())?).cloned()
    }
}

impl<List: AsyncFn() -> Result<Vec<String>>, Request: AsyncFn(String) -> Result<()>> Load<List, Request> {
    /// Waits until requests succeed, then sends them for as long as `work` runs.
    pub async fn run_during<T>(&self, work: impl Future<Output = Result<T>>) -> Result<(T, LoadReport)> {
        let schedule = BackendSchedule::default();
        let poll_backends = async {
            loop {
                let backends = (self.list_backends)().await?;
                schedule.0.borrow_mut().push_back((Instant::now() + self.lag, backends));
                sleep(self.poll_interval).await;
            }
        };
        let measure = async {
            self.warm_up(&schedule).await?;
            self.measure(&schedule, work).await
        };
        tokio::select! {
            error = poll_backends => error,
            result = measure => result,
        }
    }

    async fn send_to_backend(&self, schedule: &BackendSchedule, request_index: usize) -> Result<()> {
        (self.send_request)(schedule.select_backend(request_index).context("no backend is ready")?).await
    }

    async fn warm_up(&self, schedule: &BackendSchedule) -> Result<()> {
        let (start_time, mut success_count) = (Instant::now(), 0);
        while success_count < WARM_UP_REQUEST_COUNT {
            match self.send_to_backend(schedule, success_count).await {
                Ok(()) => success_count += 1,
                Err(error) if start_time.elapsed() > self.warm_up_timeout => {
                    return Err(error.context(format!("requests still fail after {:?}", self.warm_up_timeout)));
                }
                Err(_) => success_count = 0,
            }
            sleep(WARM_UP_INTERVAL).await;
        }
        Ok(())
    }

    async fn measure<T>(
        &self,
        schedule: &BackendSchedule,
        work: impl Future<Output = Result<T>>,
    ) -> Result<(T, LoadReport)> {
        let (mut work, mut ticker) = (pin!(work), interval(self.request_interval));
        ticker.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let (mut in_flight, mut report) = (FuturesUnordered::new(), LoadReport::default());
        let output = loop {
            tokio::select! {
                output = &mut work => break output?,
                _ = ticker.tick(), if in_flight.len() < self.max_in_flight => {
                    report.sent_count += 1;
                    in_flight.push(self.send_to_backend(schedule, report.sent_count));
                }
                Some(response) = in_flight.next() => report.errors.extend(response.err()),
            }
        };
        while let Some(response) = in_flight.next().await {
            report.errors.extend(response.err());
        }
        Ok((output, report))
    }
}

/// The ready endpoints in a list of EndpointSlices.
pub fn filter_ready_endpoints(slices: &Value) -> impl Iterator<Item = &Value> {
    let slices = slices["items"].as_array().into_iter().flatten();
    let endpoints = slices.filter_map(|slice| slice["endpoints"].as_array()).flatten();
    endpoints.filter(|endpoint| endpoint["conditions"]["ready"] == true)
}
