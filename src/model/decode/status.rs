//! Decodes a pod's status.

use serde::{Deserialize, de::IgnoredAny};

use super::{BoundedList, parse_time};
use crate::model::{
    keys,
    labels::Text,
    pod::{Condition, PodPhase, Record},
    record::{CRASH_LOOP, Startup, clip},
    record_format,
};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
pub struct Status<'a> {
    phase: Text<'a>,
    pub start_time: Option<Text<'a>>,
    conditions: BoundedList<PodCondition<'a>, 16_384>,
    container_statuses: BoundedList<ContainerStatus<'a>>,
    init_container_statuses: BoundedList<ContainerStatus<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct PodCondition<'a> {
    r#type: Text<'a>,
    status: Text<'a>,
    reason: Text<'a>,
    message: Text<'a>,
    last_transition_time: Option<Text<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct ContainerStatus<'a> {
    name: Text<'a>,
    restart_count: i64,
    state: ContainerState<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct ContainerState<'a> {
    running: Option<IgnoredAny>,
    waiting: Option<PodCondition<'a>>,
    terminated: Option<Termination<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Termination<'a> {
    message: Text<'a>,
    exit_code: i64,
}

impl<'a> Status<'a> {
    pub fn get_phase(&self) -> PodPhase {
        match &*self.phase.0 {
            "Running" | "Unknown" => PodPhase::Running,
            "Succeeded" | "Failed" => PodPhase::Finished,
            _ => PodPhase::Pending,
        }
    }

    pub fn get_condition(&self, kind: &str) -> Option<Condition> {
        self.find_condition(kind).map(PodCondition::to_model)
    }

    pub fn get_record(&self, uid: &str) -> Record {
        self.find_condition(keys::DELETE_REQUESTED).map_or(Record::None, |condition| condition.parse_record(uid))
    }

    pub fn get_sidecar_message(&self) -> Option<&str> {
        let sidecar = self.init_container_statuses.0.iter().find(|status| status.name.0 == keys::SIDECAR)?;
        Some(clip(&sidecar.state.terminated.as_ref()?.message.0))
    }

    pub fn is_taint_evicted(&self) -> bool {
        self.find_condition("DisruptionTarget").is_some_and(|condition| condition.reason.0.ends_with("TaintManager"))
    }

    pub fn is_crashed(&self, runs_to_completion: bool) -> bool {
        let list_states = || self.container_statuses.0.iter().map(|status| &status.state);
        // A Job's containers stop a moment before its phase says so, and a delete in between would fail it.
        let will_restart =
            !runs_to_completion && list_states().next().is_some() || list_states().any(|state| state.waiting.is_some());
        will_restart && list_states().all(|state| state.running.is_none())
    }

    fn find_condition(&self, kind: &str) -> Option<&PodCondition<'a>> {
        self.conditions.0.iter().find(|condition| condition.r#type.0 == kind)
    }

    pub fn get_startup_failure(&self) -> Option<Startup> {
        if let Some(scheduled) = self
            .find_condition("PodScheduled")
            .filter(|condition| matches!(&*condition.reason.0, "Unschedulable" | "SchedulingGated"))
        {
            return Some(Startup::Unschedulable(clip(&scheduled.message.0).into()));
        }
        let statuses = self.init_container_statuses.0.iter().chain(&self.container_statuses.0);
        let mut reasons = statuses.filter_map(|status| match &status.state {
            // The kubelet reports the back-off only at its next sync, which can be many seconds later.
            ContainerState { terminated: Some(exit), .. } if exit.exit_code != 0 && status.restart_count > 0 => {
                Some(CRASH_LOOP)
            }
            state => Some(&*state.waiting.as_ref()?.reason.0),
        });
        let failing = reasons.find(|reason| !matches!(*reason, "" | "ContainerCreating" | "PodInitializing"));
        failing.map(|reason| Startup::Failing(clip(reason).into()))
    }
}

impl PodCondition<'_> {
    fn to_model(&self) -> Condition {
        Condition { is_true: self.status.0 == "True", since: parse_time(self.last_transition_time.as_ref()) }
    }

    fn parse_record(&self, uid: &str) -> Record {
        let Condition { is_true: true, since: Some(since) } = self.to_model() else { return Record::Invalid };
        record_format::read(uid, since, &self.reason.0, &self.message.0)
            .map_or(Record::Invalid, |record| Record::Request(record.into()))
    }
}
