//! The inputs of one reconcile of one pod.

use std::cell::Cell;

use crate::{
    config::settings::{PodSettings, Settings},
    model::{
        Time,
        pod::Pod,
        snapshot::{ClusterSnapshot, NamespaceSnapshot},
    },
};

/// The time of one reconcile. It notes each future time that a rule compares it with, and the earliest of those is
/// when the result can change without any object changing.
#[derive(Debug)]
pub struct RequeueTimer {
    now: Time,
    requeue_at: Cell<Option<Time>>,
}

impl RequeueTimer {
    pub fn new(now: Time) -> Self {
        Self { now, requeue_at: Cell::new(None) }
    }

    pub fn now(&self) -> Time {
        self.now
    }

    pub fn requeue_at(&self) -> Option<Time> {
        self.requeue_at.get()
    }

    pub fn has_reached(&self, time: Time) -> bool {
        if self.now < time {
            self.requeue_at.update(|earliest| Some(earliest.map_or(time, |earliest| earliest.min(time))));
        }
        self.now >= time
    }
}

#[derive(Clone, Copy)]
pub struct ReconcileContext<'a> {
    pub pod: &'a Pod,
    pub namespace: &'a NamespaceSnapshot,
    pub snapshot: &'a ClusterSnapshot,
    pub pod_settings: &'a PodSettings,
    pub settings: &'a Settings,
    pub timer: &'a RequeueTimer,
}
