//! Sends Events in the background, so that no pod waits for one.

use std::{cell::RefCell, collections::HashSet};

use futures::StreamExt;
use tokio::sync::mpsc;

use crate::cluster::{api::Api, events::Event};

/// Events past this backlog are dropped.
const CAPACITY: usize = 2048;
const MAX_CONCURRENT_CALLS: usize = 2;
const MAX_REMEMBERED_NAMES: usize = 10_000;

pub struct EventQueue {
    sender: mpsc::Sender<Event>,
    /// The API server rejects a repeated name too, but that costs a call.
    sent_names: RefCell<HashSet<String>>,
}

impl EventQueue {
    /// The future sends the Events. It ends once the queue has been dropped and is empty.
    pub fn start(api: &impl Api) -> (Self, impl Future<Output = ()>) {
        let (sender, mut receiver) = mpsc::channel(CAPACITY);
        let send = async move |event| {
            if let Err(error) = api.publish(event).await {
                tracing::debug!(error = error.to_string(), "cannot store an Event");
            }
        };
        let events = futures::stream::poll_fn(move |context| receiver.poll_recv(context));
        let send_all = async move { events.for_each_concurrent(MAX_CONCURRENT_CALLS, &send).await };
        (Self { sender, sent_names: RefCell::default() }, send_all)
    }

    /// Returns `false`, and sends nothing, if an Event of the same name has been pushed before.
    pub fn push(&self, event: Event) -> bool {
        let mut sent_names = self.sent_names.borrow_mut();
        if sent_names.len() >= MAX_REMEMBERED_NAMES {
            sent_names.clear();
        }
        let is_new = sent_names.insert(event.name().into());
        if is_new {
            let _ = self.sender.try_send(event);
        }
        is_new
    }
}
