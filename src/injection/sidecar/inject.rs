//! Adds the sidecar, and the hooks that call it, to a pod's patch.

use serde_json::{Value, json};

use super::{
    SidecarPlan,
    obstacle::{has_replaceable_hook, list_tcp_ports},
};
use crate::{
    config::{
        duration,
        settings::Settings,
        wait_for::{self, OWN_HOOK_TIMEOUT},
    },
    injection::{delay::get_sleep_seconds, patch::PodPatch},
    model::{container::Container, hook::PreStop, keys, pod::Spec},
};

/// The user of gracedelete's image.
const NON_ROOT_USER_ID: u32 = 65532;

/// Adds the sidecar unless the pod has it, and hooks each container that has arrived since.
pub fn inject_sidecar(
    patch: &mut PodPatch,
    plan: &SidecarPlan,
    settings: &Settings,
    generate_secret: impl FnOnce() -> String,
) {
    let port = settings.sidecar_port;
    let path = patch.expected.sidecar_path.clone().unwrap_or_else(|| {
        let path = generate_secret();
        patch.append_init_container(build_container(&patch.expected, plan, &path, settings));
        grow_pod_grace_period(&mut patch.expected, plan.deadline_seconds);
        path
    });
    let spec = &mut patch.expected;
    let added_seconds = spec.get_annotation(keys::SLEEP_ADDED).and_then(|text| text.parse().ok()).unwrap_or(0);
    let original_grace_seconds = spec.get_grace_seconds().saturating_sub(added_seconds).max(0);
    let restart_delay_seconds = plan.drain_delay_seconds.max(OWN_HOOK_TIMEOUT.as_secs().cast_signed());
    for container in spec.containers.iter_mut().filter(|container| has_replaceable_hook(container)) {
        // A container that slept longer than the serving ones outlasts them by the same time.
        let query = match get_sleep_seconds(container, original_grace_seconds) - plan.replaced_sleep_seconds {
            extra_seconds @ 1.. => format!("?extraSeconds={extra_seconds}"),
            _ => String::new(),
        };
        container.pre_stop = Some(PreStop::HttpGet { path: format!("/{path}/{}{query}", container.name), port });
        set_probe_grace_periods(container, original_grace_seconds, restart_delay_seconds);
    }
    exclude_port_from_istio(spec, port);
}

/// The containers keep their whole grace period after the wait.
fn grow_pod_grace_period(spec: &mut Spec, added_seconds: i64) {
    let original_grace_seconds = spec.get_grace_seconds();
    for container in spec.list_running_containers_mut() {
        set_probe_grace_periods(container, original_grace_seconds, 0);
    }
    spec.grace_seconds = Some(original_grace_seconds.saturating_add(added_seconds));
    spec.set_annotation(keys::SLEEP_ADDED, added_seconds.to_string());
}

/// A probe would inherit the pod's grace period, so a hung container would be killed only after the whole deadline.
fn set_probe_grace_periods(container: &mut Container, default_seconds: i64, added_seconds: i64) {
    for probe in container.liveness_probe.iter_mut().chain(&mut container.startup_probe) {
        // The API server rejects a probe's grace period of 0.
        probe.grace_seconds = Some(probe.grace_seconds.unwrap_or(default_seconds).max(1).saturating_add(added_seconds));
    }
}

/// Istio routes a hook through its agent, past mTLS, unless the pod turns that rewrite off. The annotation replaces
/// the mesh-wide list of excluded ports, so it is created only in that case.
fn exclude_port_from_istio(spec: &mut Spec, port: u16) {
    let is_false = |value: &str| ["0", "f", "false"].contains(&&*value.to_ascii_lowercase());
    let is_rewrite_off = spec.get_annotation(keys::ISTIO_REWRITE_PROBES).is_some_and(is_false);
    let Some(excluded) = spec.get_annotation(keys::ISTIO_SKIP_PORTS).or(is_rewrite_off.then_some("")) else { return };
    let port = port.to_string();
    let entries: Vec<_> = excluded.split(',').map(str::trim).filter(|entry| !entry.is_empty()).collect();
    if !entries.contains(&&*port) && !entries.contains(&"*") {
        let value = [&entries[..], &[&port]].concat().join(",");
        spec.set_annotation(keys::ISTIO_SKIP_PORTS, value);
    }
}

fn build_container(spec: &Spec, plan: &SidecarPlan, path: &str, settings: &Settings) -> Value {
    let port_flag = format!("--port={}", settings.sidecar_port);
    let flags = [
        ("for", wait_for::join(&plan.work)),
        ("notify", wait_for::join(&plan.notify_urls)),
        ("ports", wait_for::join(&list_tcp_ports(spec).collect::<Vec<_>>())),
        ("drain-delay", format!("{}s", plan.drain_delay_seconds.min(duration::LONGEST.num_seconds()))),
        ("deadline", format!("{}s", plan.deadline_seconds.min(duration::LONGEST.num_seconds()))),
    ];
    // The decoder reads the path from the second argument.
    let mut args = vec!["wait".to_owned(), format!("--path={path}"), port_flag.clone()];
    args.extend(flags.iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| format!("--{name}={value}")));

    let template = settings.sidecar.clone().unwrap_or_default();
    let mut security_context = template.security_context;
    if !spec.has_seccomp_profile {
        // OpenShift's anyuid and nonroot constraints refuse any profile.
        security_context.remove("seccompProfile");
    }
    if spec.runs_as_root {
        // With runAsNonRoot, the kubelet refuses to start a container that inherits the pod's user ID of 0.
        security_context.entry("runAsUser").or_insert(NON_ROOT_USER_ID.into());
    }
    let mut container = template.other_fields;
    let own_fields = [
        ("name", json!(keys::SIDECAR)),
        ("restartPolicy", json!("Always")),
        ("args", json!(args)),
        ("resources", json!(plan.resources)),
        ("securityContext", security_context.into()),
        ("lifecycle", json!({"preStop": {"exec": {"command": ["gracedelete", "pre-stop", port_flag]}}})),
    ];
    container.extend(own_fields.map(|(field, value)| (field.to_owned(), value)));
    container.into()
}
