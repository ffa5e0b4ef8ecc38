use chrono::TimeDelta;
use gracedelete::{
    deletion::{
        api_results::DryRunResult,
        expiry::Requester,
        karpenter::{self, Visibility},
        patch::{PodPatch, PodWrite},
        phase::{Transition, compute_next_phase},
        reconcile::{Action, reconcile_pod},
    },
    model::{
        budget::Limit,
        keys,
        pod::{Condition, Record},
        record::{CRASH_LOOP, Client, Phase, SkipCause, Startup},
        workload::{Amount, Strategy},
    },
};

use crate::fixture::{Fixture, KARPENTER, NOW, add_seconds, check_table};

const AWAITING_REPLACEMENT: Phase = Phase::AwaitingReplacement { since: NOW, until: Some(NOW), replacement: None };
const SURGING: Phase = Phase::AwaitingReplacement { since: NOW, until: None, replacement: None };

fn describe_transition(fixture: &Fixture) -> String {
    fixture.evaluate(|context| {
        let record = context.pod.request(NOW).unwrap();
        let requester = record.client.map_or(Requester::Owner, Requester::Client);
        match compute_next_phase(context, record, requester, &fixture.results) {
            Transition::Enter(Phase::AwaitingReplacement { until: Some(until), .. }) => {
                format!("AwaitingReplacement for {}s", (until - NOW).num_seconds())
            }
            Transition::Enter(phase) => phase.name().into(),
            Transition::DryRun { next, .. } => format!("dry run before {}", next.name()),
            other => format!("{other:?}"),
        }
    })
}

fn compute_action(fixture: &Fixture) -> Action {
    fixture.evaluate(|context| reconcile_pod(context.pod, context.snapshot, &fixture.results, NOW, context.settings))
}

fn request_as_owner(fixture: &mut Fixture) {
    let record = fixture.edit_record();
    (record.client, record.by_owner) = (None, true);
}

fn start_replacement(fixture: &mut Fixture, startup: Option<Startup>) {
    fixture.detach_pod(0);
    fixture.set_phase(0, AWAITING_REPLACEMENT);
    fixture.add_pod(startup);
}

fn set_startup_seconds(fixture: &mut Fixture, seconds: i64) {
    fixture.edit_pod(0).ready = Some(Condition { is_true: true, since: Some(add_seconds(seconds - 1000)) });
}

fn exhaust_budget_in_drain(fixture: &mut Fixture) {
    fixture.add_budget(Limit::MaxUnavailable(Amount::Pods(1)), 0);
    fixture.edit_node().draining = true;
}

#[test]
fn requested_lasts_while_a_replica_set_could_pick_an_idle_pod() {
    let prepare = |it: &mut Fixture| {
        request_as_owner(it);
        it.hold_pod(0);
    };
    check_table(
        2,
        describe_transition,
        prepare,
        &[
            ("an idle sibling", |_| {}, "Requested"),
            ("after the delay", |it| it.edit_record().since = add_seconds(-3), "Draining"),
            ("no idle sibling", |it| it.hold_pod(1), "Draining"),
            ("no hold", |it| it.edit_spec(0).holds.clear(), "Released"),
        ],
    );
}

#[test]
fn awaiting_replacement_starts_only_where_the_workload_would_go_down() {
    check_table(
        1,
        describe_transition,
        |_| {},
        &[
            ("the only pod", |_| {}, "AwaitingReplacement for 75s"),
            ("a Ready sibling", |it| it.add_pod(None), "Released"),
            (
                "a sibling that is leaving",
                |it| {
                    it.add_pod(None);
                    it.set_phase(1, Phase::Released { since: NOW })
                },
                "AwaitingReplacement for 75s",
            ),
            (
                "an older sibling that crashes",
                |it| it.add_pod(Some(Startup::Failing(CRASH_LOOP.into()))),
                "AwaitingReplacement for 75s",
            ),
            ("no Service", |it| it.edit_namespace().services.clear(), "Released"),
            ("an unready pod", |it| it.edit_pod(0).ready = None, "Released"),
            ("shared state", |it| it.edit_spec(0).exclusive = true, "Released"),
            ("Recreate", |it| it.edit_workload("web").strategy = Strategy::Recreate, "Released"),
            ("maxSurge 0", |it| it.edit_rolling_update().max_surge = Amount::Percent(0), "Released"),
            ("turned off", |it| it.annotate_pod(0, keys::REPLACE_FIRST, "false"), "Released"),
            ("its owner's request", request_as_owner, "Released"),
            ("no dry run yet", |it| it.results.dry_run = None, "dry run before AwaitingReplacement"),
            (
                "a denied dry run",
                |it| it.results.dry_run = Some((NOW, DryRunResult::Denied("no".into()))),
                "SkipReplacement(RemovalDenied)",
            ),
            ("an unknown node", |it| it.snapshot.nodes.clear(), "AwaitingReplacement for 75s"),
            ("an interrupted node", |it| it.edit_node().interrupted = true, "SkipReplacement(NodeInterrupted)"),
            ("minAvailable 1", |it| it.add_budget(Limit::MinAvailable(Amount::Pods(1)), 0), "AwaitingReplacement"),
            ("maxUnavailable 0", |it| it.add_budget(Limit::MaxUnavailable(Amount::Pods(0)), 0), "AwaitingBudget"),
        ],
    );
}

#[test]
fn awaiting_replacement_ends_when_the_replacement_is_available_or_cannot_be() {
    check_table(
        1,
        describe_transition,
        |_| {},
        &[
            ("Ready", |it| start_replacement(it, None), "Released"),
            ("starting", |it| start_replacement(it, Some(Startup::Starting)), "AwaitingReplacement for 75s"),
            (
                "a slow starter",
                |it| {
                    start_replacement(it, Some(Startup::Starting));
                    set_startup_seconds(it, 180)
                },
                "AwaitingReplacement for 360s",
            ),
            (
                "a slow starter that the watch has not reported",
                |it| {
                    it.detach_pod(0);
                    it.set_phase(0, AWAITING_REPLACEMENT);
                    set_startup_seconds(it, 180)
                },
                "AwaitingReplacement for 360s",
            ),
            (
                "a flap of Ready",
                |it| {
                    start_replacement(it, Some(Startup::Starting));
                    set_startup_seconds(it, 310)
                },
                "AwaitingReplacement for 75s",
            ),
            (
                "past the deadline",
                |it| {
                    start_replacement(it, Some(Startup::Failing("ErrImagePull".into())));
                    it.edit_record().deadline = NOW
                },
                "SkipReplacement(Deadline)",
            ),
            (
                "crashing",
                |it| start_replacement(it, Some(Startup::Failing(CRASH_LOOP.into()))),
                "SkipReplacement(CrashLoop)",
            ),
            (
                "crashing under a budget",
                |it| {
                    start_replacement(it, Some(Startup::Failing(CRASH_LOOP.into())));
                    it.add_budget(Limit::MinAvailable(Amount::Pods(1)), 0);
                },
                "AwaitingReplacement",
            ),
            (
                "unschedulable, for a delete",
                |it| {
                    start_replacement(it, Some(Startup::Unschedulable(String::new())));
                    it.edit_record().client = Some(Client::Delete { since: NOW });
                },
                "AwaitingReplacement for 3s",
            ),
            (
                "a full quota",
                |it| {
                    it.detach_pod(0);
                    it.edit_workload("web-1").replica_failure = Some("quota".into())
                },
                "SkipReplacement(CreateFailed)",
            ),
        ],
    );
}

#[test]
fn surge_starts_for_a_drain_and_stays_within_max_surge() {
    check_table(
        8,
        describe_transition,
        exhaust_budget_in_drain,
        &[
            ("an exhausted budget", |_| {}, "AwaitingReplacement"),
            ("one slot left", |it| it.detach_pod(1), "AwaitingReplacement"),
            (
                "no slot left",
                |it| {
                    it.detach_pod(1);
                    it.set_phase(2, SURGING)
                },
                "AwaitingBudget",
            ),
            ("a budget that allows it", |it| it.edit_budget().allowed = 1, "Released"),
            ("a stale budget", |it| it.edit_budget().stale = true, "AwaitingBudget"),
            ("no drain", |it| it.edit_node().draining = false, "AwaitingBudget"),
            ("a rollout", |it| it.add_replica_set(2, 1), "AwaitingBudget"),
            (
                "a rollout after the detach",
                |it| {
                    it.detach_pod(0);
                    it.add_replica_set(2, 1)
                },
                "Restore",
            ),
            (
                "an uncordon after the detach",
                |it| {
                    it.detach_pod(0);
                    it.edit_node().draining = false
                },
                "Restore",
            ),
            ("a drainer that gave up", |it| it.edit_record().since = add_seconds(-15), "AwaitingBudget"),
            ("a budget that covers another owner's pod", |it| it.edit_spec(7).owner = None, "AwaitingBudget"),
            (
                "no drain, minAvailable 8",
                |it| {
                    it.add_budget(Limit::MinAvailable(Amount::Pods(8)), 0);
                    it.edit_node().draining = false
                },
                "AwaitingReplacement",
            ),
            (
                "no drain, minAvailable 8, a second pod",
                |it| {
                    it.add_budget(Limit::MinAvailable(Amount::Pods(8)), 0);
                    it.edit_node().draining = false;
                    it.detach_pod(1);
                },
                "AwaitingBudget",
            ),
            (
                "after a failed create",
                |it| it.edit_record().skip_cause = Some(SkipCause::CreateFailed),
                "AwaitingBudget",
            ),
            (
                "a minute after a failed create",
                |it| {
                    it.set_phase(0, Phase::AwaitingBudget { since: add_seconds(-60), why: String::new() });
                    it.edit_record().skip_cause = Some(SkipCause::CreateFailed);
                },
                "RetryReplacement",
            ),
        ],
    );
}

#[test]
fn awaiting_budget_lets_only_as_many_held_pods_drain_as_the_budget_allows() {
    let prepare = |it: &mut Fixture| {
        it.hold_pod(0);
        it.add_budget(Limit::MaxUnavailable(Amount::Pods(2)), 1);
    };
    check_table(
        4,
        describe_transition,
        prepare,
        &[
            ("the first pod", |_| {}, "Draining"),
            ("no dry run yet", |it| it.results.dry_run = None, "dry run before Draining"),
            (
                "a dry run over budget",
                |it| it.results.dry_run = Some((NOW, DryRunResult::OverBudget)),
                "AwaitingBudget",
            ),
            ("a draining sibling", |it| it.set_phase(1, Phase::Draining { since: NOW }), "AwaitingBudget"),
            ("a released sibling", |it| it.set_phase(1, Phase::Released { since: NOW }), "AwaitingBudget"),
            (
                "room for two",
                |it| {
                    it.set_phase(1, Phase::Draining { since: NOW });
                    it.edit_budget().allowed = 2
                },
                "Draining",
            ),
            ("no room", |it| it.edit_budget().allowed = 0, "AwaitingBudget"),
            (
                "no room, but told already",
                |it| {
                    it.edit_budget().allowed = 0;
                    it.set_phase(0, Phase::Draining { since: NOW })
                },
                "Draining",
            ),
            (
                "a delete",
                |it| {
                    it.edit_budget().allowed = 0;
                    it.edit_record().client = Some(Client::Delete { since: NOW })
                },
                "Draining",
            ),
        ],
    );
}

#[test]
fn draining_lasts_while_a_hold_is_active() {
    let prepare = |it: &mut Fixture| {
        it.hold_pod(0);
        it.set_phase(0, Phase::Draining { since: add_seconds(-5) });
    };
    check_table(
        2,
        describe_transition,
        prepare,
        &[
            ("held", |_| {}, "Draining"),
            ("lifted", |it| it.edit_spec(0).holds.clear(), "Released"),
            ("past the deadline", |it| it.edit_record().deadline = NOW, "Released"),
            ("crashed", |it| it.edit_pod(0).crashed = true, "Released"),
        ],
    );
}

#[test]
fn released_pod_waits_again_for_a_new_obstacle() {
    check_table(
        2,
        describe_transition,
        |it| it.set_phase(0, Phase::Released { since: NOW }),
        &[
            ("no change", |_| {}, "Released"),
            ("a new hold", |it| it.hold_pod(0), "Draining"),
            ("its sibling fails", |it| it.edit_pod(1).ready = None, "AwaitingReplacement for 75s"),
        ],
    );
}

#[test]
fn deadline_follows_the_annotation_up_to_max_deadline() {
    let get_written_deadline = |fixture: &Fixture| match compute_action(fixture) {
        Action::Write(write) => match *write {
            PodWrite::Status(PodPatch { record: Some(Some(record)), .. }) => (record.deadline - NOW).num_seconds(),
            other => panic!("{other:?}"),
        },
        other => panic!("{other:?}"),
    };
    check_table(
        2,
        get_written_deadline,
        |it| it.hold_pod(0),
        &[
            ("none", |_| {}, 75),
            ("raised", |it| it.annotate_pod(0, keys::DEADLINE, "10m"), 600),
            ("lowered", |it| it.annotate_pod(0, keys::DEADLINE, "5s"), 5),
            ("above maxDeadline", |it| it.annotate_pod(0, keys::DEADLINE, "2h"), 3600),
            ("unreadable", |it| it.annotate_pod(0, keys::DEADLINE, "soon"), 75),
            ("an unknown node", |it| it.snapshot.nodes.clear(), 75),
            ("an interrupted node", |it| it.edit_node().interrupted = true, 0),
        ],
    );
}

#[test]
fn idle_pod_is_requeued_for_its_next_timeout_only() {
    let get_requeue_seconds = |fixture: &Fixture| match compute_action(fixture) {
        Action::None { requeue_at } => requeue_at.map(|time| (time - NOW).num_seconds()),
        other => panic!("{other:?}"),
    };
    check_table(
        2,
        get_requeue_seconds,
        |_| {},
        &[
            ("no record", |it| it.edit_pod(0).record = Record::None, None),
            ("released", |it| it.set_phase(0, Phase::Released { since: NOW }), Some(130)),
        ],
    );
}

#[test]
fn detached_pod_is_hidden_from_karpenter_until_it_can_be_evicted() {
    let get_visibility = |fixture: &Fixture| {
        fixture.evaluate(|context| {
            let record = context.pod.request(NOW).unwrap();
            karpenter::compute_visibility(context, record, Requester::Client(record.client.unwrap()))
        })
    };
    let prepare = |it: &mut Fixture| {
        start_replacement(it, None);
        it.set_phase(0, Phase::Released { since: NOW });
        it.edit_node().consolidating = true;
    };
    check_table(
        1,
        get_visibility,
        prepare,
        &[
            ("waiting", |it| it.set_phase(0, AWAITING_REPLACEMENT), Visibility::Hidden),
            ("replaced", |_| {}, Visibility::HiddenUntilEvicted),
            (
                "replaced, but the budget lags",
                |it| it.add_budget(Limit::MinAvailable(Amount::Pods(1)), 0),
                Visibility::Hidden,
            ),
            ("released with no replacement", |it| it.edit_pod(1).ready = None, Visibility::Visible),
            ("not available yet", |it| it.edit_rolling_update().min_ready = TimeDelta::hours(1), Visibility::Visible),
            (
                "released with no replacement, for Karpenter",
                |it| {
                    it.edit_pod(1).ready = None;
                    it.edit_record().by = KARPENTER.into()
                },
                Visibility::HiddenUntilEvicted,
            ),
            ("the taint is gone", |it| it.edit_node().consolidating = false, Visibility::Visible),
            ("a delete", |it| it.edit_record().client = Some(Client::Delete { since: NOW }), Visibility::Visible),
        ],
    );
}
