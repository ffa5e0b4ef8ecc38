use gracedelete::{
    deletion::{
        admission::admit_deletion,
        caller::{AdmissionAttributes, Verb},
        verdict::{Code, Reason, SideEffect},
    },
    model::{budget::Limit, pod::Record, record::Phase, workload::Amount},
};

use crate::fixture::{Fixture, KARPENTER, NOW, check_table};

/// Whether the request is allowed, why, and whether a record is written.
fn admit_request(fixture: &Fixture, verb: Verb, grace_seconds: Option<i64>) -> (bool, Reason, bool) {
    let attributes = AdmissionAttributes { user: "admin", verb, dry_run: false, grace_seconds, uid: None };
    let verdict = fixture.evaluate(|it| admit_deletion(it.pod, &attributes, it.namespace, NOW, it.settings));
    (verdict.refusal.is_none(), verdict.reason, matches!(verdict.side_effect, SideEffect::WriteRecord(_)))
}

#[test]
fn eviction_is_never_refused_for_a_surge() {
    let prepare = |it: &mut Fixture| {
        it.edit_pod(0).record = Record::None;
        it.add_budget(Limit::MaxUnavailable(Amount::Pods(1)), 1);
    };
    check_table(
        8,
        |it| admit_request(it, Verb::Evict, None),
        prepare,
        &[
            ("the budget allows it", |_| {}, (true, Reason::NoWait, false)),
            ("the budget is exhausted", |it| it.edit_budget().allowed = 0, (true, Reason::Budget, true)),
            (
                "an eviction just used the budget",
                |it| it.edit_budget().admitted_evictions = 1,
                (true, Reason::Budget, true),
            ),
            (
                "no second copy may run",
                |it| {
                    it.edit_budget().allowed = 0;
                    it.edit_spec(0).exclusive = true
                },
                (true, Reason::NoWait, false),
            ),
            (
                "its replacement is still missing",
                |it| {
                    it.detach_pod(0);
                    it.set_phase(0, Phase::AwaitingReplacement { since: NOW, until: None, replacement: None });
                },
                (true, Reason::NoWait, false),
            ),
            ("a hold", |it| it.hold_pod(0), (false, Reason::Hold, true)),
        ],
    );
}

#[test]
fn own_grace_period_of_zero_does_not_skip_a_hold() {
    let prepare = |it: &mut Fixture| {
        it.edit_pod(0).record = Record::None;
        it.hold_pod(0);
    };
    check_table(
        2,
        |it| admit_request(it, Verb::Delete, Some(0)),
        prepare,
        &[
            ("the caller's zero", |_| {}, (true, Reason::Forced, false)),
            ("the pod's zero", |it| it.edit_spec(0).grace_seconds = Some(0), (false, Reason::Hold, true)),
            (
                "the pod's zero, no hold",
                |it| {
                    it.edit_spec(0).grace_seconds = Some(0);
                    it.edit_spec(0).holds.clear()
                },
                (true, Reason::Forced, false),
            ),
        ],
    );
}

#[test]
fn karpenters_delete_at_the_nodes_deadline_is_never_deferred() {
    let admit_delete = |fixture: &Fixture| {
        let attributes = AdmissionAttributes {
            user: KARPENTER,
            verb: Verb::Delete,
            dry_run: false,
            grace_seconds: Some(41),
            uid: None,
        };
        let verdict = fixture.evaluate(|it| admit_deletion(it.pod, &attributes, it.namespace, NOW, it.settings));
        (verdict.refusal, verdict.wait)
    };
    check_table(
        1,
        admit_delete,
        |_| {},
        &[("a sole replica", |_| {}, (None, None)), ("a hold", |it| it.hold_pod(0), (None, None))],
    );
}

#[test]
fn replica_sets_late_delete_of_a_detached_pod_gets_404() {
    let get_refusal_code = |fixture: &Fixture| {
        let user = "system:serviceaccount:kube-system:replicaset-controller";
        let attributes =
            AdmissionAttributes { user, verb: Verb::Delete, dry_run: false, grace_seconds: Some(30), uid: None };
        let verdict = fixture.evaluate(|it| admit_deletion(it.pod, &attributes, it.namespace, NOW, it.settings));
        verdict.refusal.map(|refusal| refusal.code)
    };
    let prepare = |it: &mut Fixture| {
        it.set_phase(0, Phase::Released { since: NOW });
        it.edit_record().by_owner = true;
    };
    check_table(
        2,
        get_refusal_code,
        prepare,
        &[("attached", |_| {}, None), ("detached", |it| it.detach_pod(0), Some(Code::NotFound))],
    );
}
