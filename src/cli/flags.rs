//! Every command and flag.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
};

use chrono::TimeDelta;
use clap::{ArgAction, Args, FromArgMatches, Parser, Subcommand, ValueEnum};
use wildmatch::WildMatch;

use crate::{
    cluster::{Cluster, NAME, install::service_account},
    config::{
        duration::{self, unquote},
        settings::{DrainBy, ReplaceFirst, Settings, SidecarTemplate, parse_boolean},
        shell_images::{self, ShellImages},
    },
    telemetry::log,
};

/// Makes deleting a pod safe.
#[derive(Debug, Parser)]
#[command(name = NAME, version, args_override_self = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// The kubeconfig file to use
    #[arg(long, global = true, value_name = "FILE", help_heading = "Cluster")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig context to use
    #[arg(long, global = true, value_name = "NAME", help_heading = "Cluster")]
    pub context: Option<String>,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Show what each workload gains, what stays at risk and what a drain would do, from a cluster or from manifests
    Plan(super::plan::Flags),
    /// List the pods whose delete or eviction is waiting, and what each waits for
    Status(Status),
    /// List the waits that have ended, with their outcomes and a summary by workload
    History(History),
    /// Cancel the recorded delete or eviction of pods, and restore them
    Cancel(Pods),
    /// End the waits of pods for holds and replacements, and keep their graceful shutdown
    Release(Pods),
    /// Check that the install works, and say how to fix what does not
    Doctor(Doctor),
    /// Wait for holds, remove the webhooks, then finish or put back every marked pod and open every gate
    ReleaseAll(ReleaseAll),
    /// Serve admission reviews over HTTPS
    Webhook(Webhook),
    /// Move pods through their phases, and keep the certificates and webhook configurations right
    Controller(Controller),
    /// Answer a pod's preStop hooks once its work is done; runs as a sidecar
    Wait(crate::sidecar::Flags),
    /// Tell the sidecar that its pod is terminating; runs as the sidecar's own preStop hook
    PreStop(crate::sidecar::PreStopFlags),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Debug, Args)]
pub struct Status {
    #[command(flatten)]
    pub scope: Scope,
    /// Only these pods, as NAME or pod/NAME
    #[arg(value_name = "POD", value_parser = pod_name, conflicts_with_all = ["all_namespaces", "selector"])]
    pub pods: Vec<String>,
    /// List pods in all namespaces
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
    /// Only pods that match this label selector
    #[arg(short = 'l', long, value_name = "SELECTOR")]
    pub selector: Option<String>,
    /// Keep running, and print each change
    #[arg(short, long)]
    pub watch: bool,
    /// The output format
    #[arg(short, long, default_value = "table", value_name = "table|json", value_parser = choice::<Output>)]
    pub output: Output,
}

#[derive(Debug, Args)]
pub struct History {
    #[command(flatten)]
    pub scope: Scope,
    /// List entries of all namespaces
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
    /// Only waits that ended within this duration, such as 12h
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    pub since: Option<TimeDelta>,
    /// The namespace that gracedelete runs in, if you may not read its webhook configuration
    #[arg(long, value_name = "NAMESPACE", value_parser = object_name)]
    pub install_namespace: Option<String>,
    /// The output format
    #[arg(short, long, default_value = "table", value_name = "table|json", value_parser = choice::<Output>)]
    pub output: Output,
}

#[derive(Debug, Args)]
pub struct Pods {
    #[command(flatten)]
    pub scope: Scope,
    /// The pods, as NAME or pod/NAME
    #[arg(required = true, value_name = "POD", value_parser = pod_name)]
    pub pods: Vec<String>,
}

#[derive(Debug, Args)]
pub struct Scope {
    /// The namespace, if not the context's
    #[arg(short, long, value_parser = object_name)]
    pub namespace: Option<String>,
}

impl Scope {
    pub fn namespace<'a>(&'a self, cluster: &'a Cluster) -> &'a str {
        self.namespace.as_deref().unwrap_or(cluster.default_namespace())
    }
}

#[derive(Debug, Args)]
pub struct Doctor {
    /// Look for unprotected pods in this namespace only
    #[arg(short, long, value_parser = object_name)]
    pub namespace: Option<String>,
    /// Keep checking for this long, until nothing fails
    #[arg(long, default_value = "0", value_name = "DURATION", value_parser = duration::parse)]
    pub wait: TimeDelta,
    /// Do not look for unprotected pods
    #[arg(long, conflicts_with = "namespace")]
    pub skip_pods: bool,
    /// The output format
    #[arg(short, long, default_value = "table", value_name = "table|json", value_parser = choice::<Output>)]
    pub output: Output,
}

#[derive(Debug, Args)]
pub struct ReleaseAll {
    /// End the holds instead of waiting for them
    #[arg(long)]
    pub force: bool,
    /// How long to wait for holds
    #[arg(long, default_value = "4m", value_name = "DURATION", value_parser = duration::parse)]
    pub timeout: TimeDelta,
}

#[derive(Debug, Args)]
pub struct Webhook {
    #[command(flatten)]
    pub service: Service,
    /// The plain port for probes and metrics
    #[arg(long, env = "GRACEDELETE_ADMIN_PORT", default_value_t = 10263, value_name = "PORT")]
    pub admin_port: u16,
    /// Also write the certificates and the token here, for a local run
    #[arg(long, env = "GRACEDELETE_CERT_DIR", value_name = "DIR")]
    pub cert_dir: Option<PathBuf>,
}

#[derive(Debug, Args)]
pub struct Controller {
    #[command(flatten)]
    pub service: Service,
    /// The plain port for probes and metrics
    #[arg(long, env = "GRACEDELETE_ADMIN_PORT", default_value_t = 10264, value_name = "PORT")]
    pub admin_port: u16,
    /// How often all pods are listed anew; 0 means on events only
    #[arg(long, env = "GRACEDELETE_RECONCILE_INTERVAL", default_value = "5m", value_name = "DURATION", value_parser = zero_or_a_second)]
    pub reconcile_interval: TimeDelta,
    /// How long an issued certificate is valid; it is renewed at half of that
    #[arg(long, env = "GRACEDELETE_CERTIFICATE_LIFETIME", default_value = "720h", value_name = "DURATION", value_parser = at_least::<20_000>)]
    pub certificate_lifetime: TimeDelta,
    /// Serve the certificate in this Secret instead of issuing one
    #[arg(long, env = "GRACEDELETE_CERTIFICATE_SOURCE", value_name = "SECRET", value_parser = object_name)]
    pub certificate_source: Option<String>,
    /// This replica's name in the Lease; random if not given
    #[arg(long, env = "GRACEDELETE_IDENTITY", value_name = "NAME")]
    pub identity: Option<String>,
    /// Answer reviews while the webhook in the same pod is down
    #[arg(long, env = "GRACEDELETE_STANDBY", default_value = "false", value_name = "true|false", action = ArgAction::Set, value_parser = parse_boolean)]
    pub standby: bool,
}

/// The settings that the webhook and the controller share.
#[derive(Debug, Args)]
pub struct Service {
    /// Least time between two writes of the timestamp annotation on one pod
    #[arg(long, env = "GRACEDELETE_INTERVAL", default_value = "10s", value_name = "DURATION", value_parser = at_least::<100>)]
    pub interval: TimeDelta,
    /// How long a deleted pod keeps serving before its shutdown starts
    #[arg(long, env = "GRACEDELETE_DRAIN_DELAY", default_value = "15s", value_name = "DURATION", value_parser = duration::parse)]
    pub drain_delay: TimeDelta,
    /// How long holds and replacements are waited for
    #[arg(long, env = "GRACEDELETE_DEADLINE", default_value = "75s", value_name = "DURATION", value_parser = duration::parse)]
    pub deadline: TimeDelta,
    /// The longest that a pod's own annotations can make it stay
    #[arg(long, env = "GRACEDELETE_MAX_DEADLINE", default_value = "1h", value_name = "DURATION", value_parser = duration::parse)]
    pub max_deadline: TimeDelta,
    /// How often certificates and webhook configurations are checked
    #[arg(long, env = "GRACEDELETE_RESYNC_PERIOD", default_value = "2m", value_name = "DURATION", value_parser = at_least::<1000>)]
    pub resync_period: TimeDelta,
    /// Which pods get the shutdown delay: those that receive traffic, or all that do not run to completion
    #[arg(long, env = "GRACEDELETE_DRAIN_BY", default_value = "auto", value_name = "auto|sleep", value_parser = str::parse::<DrainBy>)]
    pub drain_by: DrainBy,
    /// Which of a Deployment's pods wait for a replacement: the last one behind a Service, all or none
    #[arg(long, env = "GRACEDELETE_REPLACE_FIRST", default_value = "auto", value_name = "auto|true|false", value_parser = str::parse::<ReplaceFirst>)]
    pub replace_first: ReplaceFirst,
    /// Give a serving container without a readiness or startup probe a TCP startup probe
    #[arg(long, env = "GRACEDELETE_ADD_STARTUP_PROBE", default_value = "false", value_name = "true|false", action = clap::ArgAction::Set, value_parser = parse_boolean)]
    pub add_startup_probe: bool,
    /// Images that contain /bin/sh, so that their preStop hooks can be delayed; separated by commas, * matches any text
    #[arg(long, env = "GRACEDELETE_SHELL_IMAGES", default_value = shell_images::DEFAULT_PATTERNS, value_name = "PATTERNS")]
    pub shell_images: String,
    /// The image, resources and security context of the container that wait-for injects
    #[arg(long, env = "GRACEDELETE_SIDECAR", value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<SidecarTemplate>(text))]
    pub sidecar: Option<SidecarTemplate>,
    /// The port of that container
    #[arg(long, env = "GRACEDELETE_SIDECAR_PORT", default_value_t = 10265, value_name = "PORT")]
    pub sidecar_port: u16,
    /// Users that are never refused, separated by commas; * matches any text
    #[arg(
        long,
        env = "GRACEDELETE_PASS_THROUGH_USERS",
        default_value = "*descheduler*,*vpa-updater*,*vertical-pod-autoscaler-updater*,system:vpa-recommender",
        value_name = "PATTERNS",
        value_delimiter = ','
    )]
    pub pass_through_users: Vec<String>,
    /// Whether gracedelete drains pods itself, or leaves that to KusionStack
    #[arg(long, env = "GRACEDELETE_MODE", default_value = "standalone", value_name = "standalone|kusionstack", value_parser = choice::<Mode>)]
    pub mode: Mode,
    /// The namespace of the install
    #[arg(short, long, env = "GRACEDELETE_NAMESPACE", default_value = NAME, value_parser = object_name)]
    pub namespace: String,
    /// The address to serve reviews on
    #[arg(long, env = "GRACEDELETE_HOST", default_value = "127.0.0.1", value_name = "IP")]
    pub host: IpAddr,
    /// The port to serve reviews on
    #[arg(long, env = "GRACEDELETE_PORT", default_value_t = 10250)]
    pub port: u16,
    /// How long reviews are still served after SIGTERM
    #[arg(long, env = "GRACEDELETE_SHUTDOWN_DELAY", default_value = "5s", value_name = "DURATION", value_parser = duration::parse)]
    pub shutdown_delay: TimeDelta,
    /// The least level to log
    #[arg(long, env = "GRACEDELETE_LOG_LEVEL", default_value = "info", value_name = "error|warn|info|debug", value_parser = |text: &str| unquote(text).parse::<tracing::Level>())]
    pub log_level: tracing::Level,
    /// The format of log lines
    #[arg(long, env = "GRACEDELETE_LOG_FORMAT", default_value = "text", value_name = "text|json", value_parser = choice::<log::Format>)]
    pub log_format: log::Format,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Output {
    Table,
    Json,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Mode {
    Standalone,
    Kusionstack,
}

impl Service {
    /// The settings of an install that changes none.
    pub fn defaults() -> Self {
        Self::from_variables(&[]).unwrap_or_else(|error| error.exit())
    }

    /// The settings of a process that has these environment variables. Our own play no part.
    pub fn from_variables(variables: &[(String, String)]) -> Result<Self, clap::Error> {
        let command = Self::augment_args(clap::Command::new(NAME));
        let as_flag = |flag: &clap::Arg| {
            let (_, value) = variables.iter().rfind(|(name, _)| flag.get_env() == Some(name.as_ref()))?;
            Some(format!("--{}={value}", flag.get_long()?))
        };
        let words: Vec<_> = [NAME.to_owned()].into_iter().chain(command.get_arguments().filter_map(as_flag)).collect();
        Self::from_arg_matches(&command.mut_args(|flag| flag.env(None)).try_get_matches_from(words)?)
    }

    pub fn policy(&self) -> Settings {
        let patterns =
            self.pass_through_users.iter().map(|pattern| unquote(pattern)).filter(|pattern| !pattern.is_empty());
        Settings {
            interval: self.interval,
            drain_delay: self.drain_delay,
            deadline: self.deadline,
            max_deadline: self.max_deadline,
            drain_by: self.drain_by,
            replace_first: self.replace_first,
            add_startup_probe: self.add_startup_probe,
            shell_images: ShellImages::parse(&self.shell_images),
            sidecar: self.sidecar.clone(),
            sidecar_port: self.sidecar_port,
            pass_through_users: patterns.map(WildMatch::new).collect(),
            own_user: service_account(&self.namespace),
        }
    }

    /// The wildcard address of the host's family. A run on loopback stays on loopback.
    pub fn all_addresses(&self, port: u16) -> SocketAddr {
        match self.host {
            host if host.is_loopback() => (host, port).into(),
            IpAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, port).into(),
            IpAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, port).into(),
        }
    }
}

fn at_least<const MILLISECONDS: i64>(text: &str) -> Result<TimeDelta, String> {
    let (length, least) =
        (duration::parse(text).map_err(|error| error.to_string())?, TimeDelta::milliseconds(MILLISECONDS));
    (length >= least)
        .then_some(length)
        .ok_or_else(|| format!("it must be at least {:?}", least.to_std().unwrap_or_default()))
}

fn zero_or_a_second(text: &str) -> Result<TimeDelta, String> {
    duration::parse(text).ok().filter(TimeDelta::is_zero).map_or_else(|| at_least::<1000>(text), Ok)
}

pub(super) fn choice<T: ValueEnum>(text: &str) -> Result<T, String> {
    T::from_str(unquote(text), true).map_err(|_| {
        let names: Vec<_> = T::value_variants()
            .iter()
            .filter_map(|value| Some(value.to_possible_value()?.get_name().to_owned()))
            .collect();
        format!("it must be one of {}", names.join(", "))
    })
}

/// These names go into a URL or a selector, and Kubernetes has only lower-case ones.
fn object_name(text: &str) -> Result<String, &'static str> {
    let name = unquote(text).to_ascii_lowercase();
    let valid = name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
    valid.then_some(name).ok_or("a name has only letters, digits, dashes and dots")
}

fn pod_name(text: &str) -> Result<String, &'static str> {
    name_of(["pods/", "pod/", "po/"], text)
}

pub(super) fn node_name(text: &str) -> Result<String, &'static str> {
    name_of(["nodes/", "node/", "no/"], text)
}

/// A name that may start with its kind, as kubectl prints it.
fn name_of(kinds: [&str; 3], text: &str) -> Result<String, &'static str> {
    let text = unquote(text).to_ascii_lowercase();
    object_name(kinds.iter().find_map(|kind| text.strip_prefix(kind)).unwrap_or(&text))
}
