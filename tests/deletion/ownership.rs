use gracedelete::{
    config::opt_in,
    deletion::ownership::{Ownership, compute_ownership},
    model::{keys, labels::Labels, pod::Record, record::Startup, workload::Strategy},
};

use crate::fixture::{Fixture, NOW, check_table};

fn get_ownership(fixture: &Fixture) -> Ownership {
    fixture.evaluate(|it| {
        compute_ownership(it.pod, it.pod.request(NOW), it.namespace.find_owner(it.pod), it.namespace, it.timer)
    })
}

fn roll_out(fixture: &mut Fixture, max_unavailable: u32) {
    fixture.edit_rolling_update().max_unavailable = max_unavailable;
    fixture.edit_workload("web-1").replicas = 0;
    fixture.add_replica_set(2, 1);
}

#[test]
fn detached_pod_follows_the_strategy_of_its_deployment() {
    let prepare = |it: &mut Fixture| {
        it.detach_pod(0);
        it.add_pod(Some(Startup::Starting));
    };
    check_table(
        1,
        get_ownership,
        prepare,
        &[
            ("the same template", |_| {}, Ownership::Needed),
            ("maxUnavailable 0", |it| roll_out(it, 0), Ownership::Undecided),
            (
                "maxUnavailable 0, a new pod is available",
                |it| {
                    roll_out(it, 0);
                    it.add_pod(None)
                },
                Ownership::Surplus,
            ),
            ("maxUnavailable 1", |it| roll_out(it, 1), Ownership::Surplus),
            (
                "maxUnavailable 1, paused",
                |it| {
                    roll_out(it, 1);
                    it.edit_workload("web").paused = true
                },
                Ownership::Undecided,
            ),
            (
                "maxUnavailable 1, rolled back",
                |it| {
                    roll_out(it, 1);
                    it.add_replica_set(1, 1);
                    it.edit_workload("web-1").revision = 3
                },
                Ownership::Needed,
            ),
            (
                "Recreate, the same template",
                |it| it.edit_workload("web").strategy = Strategy::Recreate,
                Ownership::Needed,
            ),
            (
                "Recreate, a new template",
                |it| {
                    it.edit_workload("web").strategy = Strategy::Recreate;
                    it.edit_workload("web-1").replicas = 0
                },
                Ownership::Surplus,
            ),
        ],
    );
}

#[test]
fn only_a_pod_that_gracedelete_detached_is_managed_after_an_opt_out() {
    let prepare = |it: &mut Fixture| {
        it.detach_pod(0);
        it.edit_namespace().labels = Some(Labels::default());
        it.edit_spec(0).annotations.clear();
        it.edit_spec(0).other_owners.clear();
    };
    check_table(
        1,
        |it| opt_in::is_managed(it.get_pod(), &it.snapshot).unwrap(),
        prepare,
        &[
            ("a Deployment as its owner", |it| it.edit_pod(0).record = Record::None, false),
            ("and a record of this release", |_| {}, false),
            ("the marker", |it| it.annotate_pod(0, keys::DETACHED, "web-1-0"), true),
            ("another pod's marker", |it| it.annotate_pod(0, keys::DETACHED, "web-1-9"), false),
            ("a record of an earlier release", |it| it.edit_record().timeout = None, true),
            (
                "a reference to its ReplicaSet",
                |it| {
                    let set = it.edit_workload("web-1").id.clone();
                    it.edit_spec(0).other_owners.push(set)
                },
                true,
            ),
        ],
    );
}
