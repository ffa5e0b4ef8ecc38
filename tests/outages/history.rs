//! The stored history under its limits and through changes of leader, and outcomes that need a busy or broken replica.

use std::time::Instant;

use chrono::{TimeDelta, Utc};
use gracedelete::model::history::{Entry, History, MAX_BYTES, MAX_ENTRY_COUNT};
use serde_json::json;

use crate::{
    harness::{
        api::text, app::*, at_once, kubelet::Fate, pause, proxy::Fault, replica::CONTROLLER, wait_until, world::World,
    },
    with_world,
};

const CONFIG_MAP: &str = "/api/v1/namespaces/gracedelete/configmaps/gracedelete";

fn read_stored_text(world: &World) -> String {
    text(&world.api.get(CONFIG_MAP).ok()["data"]["history.json"]).into()
}

fn list_entries(world: &World, pod: &Pod) -> Vec<Entry> {
    let entries = History::decode(&read_stored_text(world)).unwrap().entries;
    entries.into_iter().filter(|entry| entry.pod == pod.name).collect()
}

#[track_caller]
fn wait_for_entry(world: &World, pod: &Pod) -> Entry {
    wait_until(&format!("the history has an entry for {}", pod.name), || {
        pause(0.2);
        !list_entries(world, pod).is_empty()
    });
    list_entries(world, pod).remove(0)
}

fn count_writes(world: &World) -> usize {
    world.proxy.calls().iter().filter(|call| call.is_write() && call.path.contains("/configmaps")).count()
}

fn start_held_request<'a>(app: &'a App) -> Pod<'a> {
    let pod = app.run(json!({"metadata": {"annotations": {DEADLINE: "1h"}}}));
    pod.hold_and_evict();
    pod
}

fn delete_by_force(app: &App, pod: &Pod) {
    app.api.delete_with(&pod.path, json!({"gracePeriodSeconds": 0})).ok();
}

#[test]
fn full_history_keeps_its_newest_entries_is_written_once_per_interval_and_survives_an_upgrade() {
    with_world(json!({"interval": "3s"}), |world| {
        let (mut history, oldest) = (History::default(), Utc::now() - TimeDelta::days(1));
        let build_entry =
            |index| Entry { id: format!("{index}"), time: oldest + TimeDelta::seconds(index), ..Entry::default() };
        history.merge_entries(&(0..MAX_ENTRY_COUNT as i64).map(build_entry).collect::<Vec<_>>());
        world.api.patch(CONFIG_MAP, json!({"data": {"history.json": history.encode()}}));
        let app = world.opted_in();
        let pods: Vec<_> = (0..12).map(|_| start_held_request(&app)).collect();
        assert_eq!(count_writes(world), 0);

        let start = Instant::now();
        for pod in &pods {
            delete_by_force(&app, pod);
            pause(0.4);
        }
        wait_for_entry(world, &pods[11]);
        let write_count = count_writes(world);
        assert!(write_count as u64 <= 1 + start.elapsed().as_secs() / 3, "{write_count} in {:?}", start.elapsed());

        let stored_text = read_stored_text(world);
        let entries = History::decode(&stored_text).unwrap().entries;
        assert!(stored_text.len() <= MAX_BYTES && entries.len() == MAX_ENTRY_COUNT && entries[0].id == "12");
        assert!(pods.iter().all(|pod| list_entries(world, pod).len() == 1));
        assert!(world.cli(&["history", "-A"]).1.contains("the history is full"));
        assert!(!world.cli(&["history", "-A", "--since", "1h"]).1.contains("the history is full"));
        world.install(json!({"deadline": "90s"}));
        assert_eq!(read_stored_text(world), stored_text);
    });
}

#[test]
fn new_leader_adds_what_ended_during_the_handover_and_repeats_nothing() {
    with_world(json!({}), |world| {
        let (app, leader) = (world.opted_in(), world.leader().unwrap());
        let [stored, unwritten, unseen] = [(); 3].map(|()| start_held_request(&app));
        delete_by_force(&app, &stored);
        wait_for_entry(world, &stored);
        world
            .proxy
            .inject(move |call| (call.replica == leader && call.path.contains("/configmaps")).then_some(Fault::Cut));
        delete_by_force(&app, &unwritten);
        app.await_event(&["Warning WaitAborted", &unwritten.name]);
        world.replica(leader).processes[CONTROLLER] = None;
        delete_by_force(&app, &unseen);

        wait_for_entry(world, &unseen);
        app.await_event(&["Warning WaitAborted", &unseen.name]);
        assert_eq!([&stored, &unwritten, &unseen].map(|pod| list_entries(world, pod).len()), [1; 3]);
        assert_eq!(app.events().iter().filter(|event| event.starts_with("Warning")).count(), 3);
        // The killed leader has taken its counters with it.
        assert_eq!(world.metric(&["outcomes_total", "bypassed"]), 2.0);
    });
}

#[test]
fn replicas_that_shut_down_together_flush_each_entry_once() {
    with_world(json!({"interval": "1h"}), |world| {
        let app = world.opted_in();
        let pod = start_held_request(&app);
        delete_by_force(&app, &pod);
        app.await_event(&["Warning WaitAborted"]);
        assert_eq!(count_writes(world), 0);
        (0..2).for_each(|index| world.replica(index).process(CONTROLLER).signal("TERM"));
        wait_until("both controllers exit", || {
            (0..2).all(|index| world.replica(index).process(CONTROLLER).exit_code() == Some(0))
        });
        assert_eq!(list_entries(world, &pod).len(), 1);
    });
}

#[test]
fn overdue_controller_and_open_call_limit_are_reported_as_causes() {
    const MAX_OPEN_CALLS: usize = 16;
    with_world(json!({"replicaCount": 1, "deadline": "10m"}), |world| {
        let app = world.app("Deployment", 1, build_deadline_spec("5s"));
        let pod = app.first();
        world.proxy.inject(|call| call.body.contains(r#""reason":"Released""#).then_some(Fault::Status(500)));
        pod.detach();
        wait_until("the eviction is allowed with a warning", || {
            pause(0.5);
            pod.evict().warnings.iter().any(|warning| warning.contains("the controller had not released it"))
        });
        assert_eq!(wait_for_entry(world, &pod).cause.as_deref(), Some("overdue"));
        app.await_event(&["Warning DeadlineExceeded", "the controller had not released it"]);
        world.proxy.heal();

        let app = world.opted_in();
        app.expose(json!({}));
        for name in (0..=MAX_OPEN_CALLS).map(|index| format!("web-{index}")) {
            let template = merged(template(), json!({"metadata": {"labels": {"name": name}}}));
            let spec = json!({"selector": {"matchLabels": {"name": name}}, "template": template});
            let metadata = json!({"name": name, "namespace": app.namespace});
            app.api.apply(&json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}));
        }
        app.settle(MAX_OPEN_CALLS + 1);
        app.set_fate(Fate::Starting);
        let pods = app.pods();
        // Detached one by one, so that each of the concurrent deletes needs only one write.
        for pod in &pods {
            assert_eq!(pod.evict().code, 429);
            wait_until("the pod is detached", || pod.owner() == "Deployment");
        }
        let replies = at_once(&pods, |pod| {
            let reply = pod.delete();
            app.set_fate(Fate::Run);
            reply
        });
        let is_over_limit = |index: &usize| replies[*index].warnings.concat().contains("limit of open delete calls");
        let over_limit: Vec<_> = (0..pods.len()).filter(is_over_limit).collect();
        let results: Vec<_> = replies.iter().map(|reply| (reply.code, &reply.warnings)).collect();
        assert!(over_limit.len() == 1 && replies.iter().all(|reply| reply.is_ok()), "{results:?}");
        assert_eq!(wait_for_entry(world, &pods[over_limit[0]]).cause.as_deref(), Some("open_call_limit"));
        app.await_event(&["Warning WaitAborted", "limit of open delete calls"]);
    });
}
