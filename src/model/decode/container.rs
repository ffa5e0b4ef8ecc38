//! Decodes a container.

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::{Deserialize, de::IgnoredAny};

use super::{BoundedList, SecurityContext};
use crate::model::{
    container::{self as model, ContainerPort, Protocol, Shell},
    hook::{PreStop, find_shell},
    labels::Text,
    resources::ResourceRequirements,
};

/// A hook with this many words may have been truncated, so it is never rewritten.
const MAX_HOOK_WORDS: usize = 256;
/// Enough for a shell, its launcher and its first flag.
const MAX_SHELL_WORDS: usize = 4;
const DEFAULT_PROBE_PERIOD_SECONDS: i64 = 10;
const DEFAULT_FAILURE_THRESHOLD: i64 = 3;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
pub struct Container<'a> {
    pub name: String,
    image: Text<'a>,
    command: BoundedList<Text<'a>, MAX_SHELL_WORDS>,
    pub args: BoundedList<Text<'a>, MAX_SHELL_WORDS>,
    restart_policy: Text<'a>,
    lifecycle: Option<Lifecycle<'a>>,
    liveness_probe: Option<Probe<'a>>,
    readiness_probe: Option<Probe<'a>>,
    startup_probe: Option<Probe<'a>>,
    ports: BoundedList<Port<'a>, 256>,
    volume_mounts: BoundedList<VolumeMount<'a>, 256>,
    pub resources: ResourceRequirements,
    security_context: SecurityContext,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Lifecycle<'a> {
    pre_stop: Option<Handler<'a>>,
    post_start: Option<Handler<'a>>,
    stop_signal: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Handler<'a> {
    sleep: Option<SleepAction>,
    exec: Option<ExecAction<'a, MAX_HOOK_WORDS>>,
    http_get: Option<HttpGetAction>,
    tcp_socket: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SleepAction {
    seconds: i64,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct ExecAction<'a, const MAX_WORDS: usize> {
    command: BoundedList<Text<'a>, MAX_WORDS>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct HttpGetAction {
    path: String,
    port: IntOrString,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Probe<'a> {
    exec: Option<ExecAction<'a, MAX_SHELL_WORDS>>,
    initial_delay_seconds: i32,
    period_seconds: i32,
    failure_threshold: i32,
    termination_grace_period_seconds: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Port<'a> {
    name: Text<'a>,
    protocol: Protocol,
    container_port: i64,
    host_port: i64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct VolumeMount<'a> {
    name: Text<'a>,
    read_only: bool,
}

impl AsRef<str> for Text<'_> {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

fn to_strings(words: &[Text]) -> Vec<String> {
    words.iter().map(|word| word.0.to_string()).collect()
}

impl Container<'_> {
    pub fn has_host_port(&self) -> bool {
        self.ports.0.iter().any(|port| port.host_port != 0)
    }

    pub fn is_native_sidecar(&self) -> bool {
        self.restart_policy.0 == "Always"
    }

    pub fn has_seccomp_profile(&self) -> bool {
        self.security_context.seccomp_profile.is_some()
    }

    pub fn mounts_writable(&self, volume_name: &str) -> bool {
        self.volume_mounts.0.iter().any(|mount| !mount.read_only && mount.name.0 == volume_name)
    }

    pub fn into_model(self) -> model::Container {
        let pre_stop = self.lifecycle.as_ref().and_then(|lifecycle| lifecycle.pre_stop.as_ref()).map(Handler::to_model);
        model::Container {
            is_native_sidecar: self.is_native_sidecar(),
            ports: self.ports.0.iter().filter_map(Port::to_model).collect(),
            shell: matches!(pre_stop, Some(PreStop::Exec { .. })).then(|| self.detect_shell()),
            pre_stop,
            lifecycle: match &self.lifecycle {
                None => model::Lifecycle::Absent,
                Some(Lifecycle { post_start: None, stop_signal: None, .. }) => model::Lifecycle::NoOtherFields,
                Some(_) => model::Lifecycle::OtherFields,
            },
            has_readiness_probe: self.readiness_probe.is_some(),
            liveness_probe: self.liveness_probe.as_ref().map(Probe::to_model),
            startup_probe: self.startup_probe.as_ref().map(Probe::to_model),
            name: self.name,
        }
    }

    fn detect_shell(&self) -> Shell {
        let handlers =
            self.lifecycle.iter().flat_map(|lifecycle| lifecycle.pre_stop.iter().chain(&lifecycle.post_start));
        let hook_commands = handlers.filter_map(|handler| Some(&handler.exec.as_ref()?.command.0));
        let probes = [&self.liveness_probe, &self.readiness_probe, &self.startup_probe].into_iter().flatten();
        let probe_commands = probes.filter_map(|probe| Some(&probe.exec.as_ref()?.command.0));
        // An entrypoint can take any arguments, so `args` count only if they pass a script to the shell.
        let args = Some(&self.args.0).filter(|args| args.iter().any(|word| word.0 == "-c"));
        let mut commands = hook_commands.chain([&self.command.0]).chain(probe_commands).chain(args);
        match commands.find_map(|command| find_shell(command)) {
            Some(shell) => Shell::Command(to_strings(shell)),
            None => Shell::Unknown { image: self.image.0.to_string() },
        }
    }
}

impl Handler<'_> {
    fn to_model(&self) -> PreStop {
        match self {
            Self { sleep: Some(sleep), .. } => PreStop::Sleep { seconds: sleep.seconds },
            Self { exec: Some(exec), .. } if (1..MAX_HOOK_WORDS).contains(&exec.command.0.len()) => {
                PreStop::Exec { command: to_strings(&exec.command.0) }
            }
            Self { http_get: Some(HttpGetAction { path, port: IntOrString::Int(port) }), .. } => {
                u16::try_from(*port).map_or(PreStop::Other, |port| PreStop::HttpGet { path: path.clone(), port })
            }
            Self { exec: None, http_get: None, tcp_socket: None, .. } => PreStop::Empty,
            _ => PreStop::Other,
        }
    }
}

impl Probe<'_> {
    fn to_model(&self) -> model::Probe {
        let apply_default = |value: i32, default| if value > 0 { value.into() } else { default };
        let period_seconds = apply_default(self.period_seconds, DEFAULT_PROBE_PERIOD_SECONDS);
        let failure_threshold = apply_default(self.failure_threshold, DEFAULT_FAILURE_THRESHOLD);
        model::Probe {
            grace_seconds: self.termination_grace_period_seconds,
            failure_seconds: apply_default(self.initial_delay_seconds, 0) + period_seconds * failure_threshold,
        }
    }
}

impl Port<'_> {
    fn to_model(&self) -> Option<ContainerPort> {
        let number = self.container_port.try_into().ok()?;
        Some(ContainerPort { name: self.name.0.as_ref().into(), number, protocol: self.protocol })
    }
}
