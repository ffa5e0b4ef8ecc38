//! `gracedelete doctor`: checks an install from the outside. `failurePolicy: Ignore` hides a broken one.

pub mod rights;
mod workloads;

use std::{
    io::{self, Write},
    process::ExitCode,
    time::Duration,
};

use anyhow::Result;
use chrono::Utc;
use serde::Serialize;

use super::{
    flags::{Doctor, Output},
    printable,
    settings::{InstalledSettings, Source},
    some_of,
};
use crate::{
    cluster::{
        self, Cluster, NAME,
        install::{Configuration, PROBE_ACTIVE, PROBE_IDLE, Stage, service_host},
    },
    deletion::caller::Verb,
    tls::identity::Identity,
};

const PAUSE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
enum Level {
    Ok,
    Warn,
    Fail,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    level: Level,
    message: String,
    fix: Option<String>,
}

/// A level, a message and a fix.
type Checked = cluster::Result<(Level, String, Option<String>)>;

fn ok(message: String) -> Checked {
    Ok((Level::Ok, message, None))
}

fn warn(message: String, fix: String) -> Checked {
    Ok((Level::Warn, message, Some(fix)))
}

fn fail(message: String, fix: String) -> Checked {
    Ok((Level::Fail, message, Some(fix)))
}

impl Finding {
    fn new(check: &'static str, checked: Checked) -> Self {
        let (level, message, fix) = checked.unwrap_or_else(|error| {
            let fix = if error.is_unauthorized() {
                "run doctor as a cluster admin"
            } else {
                "check that kubectl reaches this cluster"
            };
            (Level::Fail, format!("cannot be checked: {error}"), Some(fix.into()))
        });
        Self { check, level, message, fix }
    }
}

pub async fn run(cluster: &Cluster, flags: &Doctor) -> Result<ExitCode> {
    let give_up = Utc::now() + flags.wait;
    let failed = |findings: &[Finding]| findings.iter().any(|finding| finding.level == Level::Fail);
    let mut findings = examine(cluster, flags).await;
    while failed(&findings) && Utc::now() < give_up {
        tokio::time::sleep(PAUSE).await;
        findings = examine(cluster, flags).await;
    }
    let mut out = io::stdout();
    if flags.output == Output::Json {
        writeln!(out, "{}", serde_json::to_string_pretty(&serde_json::json!({"items": findings}))?)?;
    } else {
        for Finding { check, level, message, fix } in &findings {
            writeln!(out, "{level:5} {check:12} {}", printable(message))?;
            fix.iter().try_for_each(|fix| writeln!(out, "{:18} fix: {}", "", printable(fix)))?;
        }
    }
    Ok(if failed(&findings) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

async fn examine(cluster: &Cluster, flags: &Doctor) -> Vec<Finding> {
    let install = match Install::find(cluster).await {
        Ok(Some(install)) => install,
        Ok(None) => {
            let message = format!("there is no {} named {NAME}", Stage::Validate.kind());
            return vec![Finding::new(
                "install",
                fail(message, "install the chart, or run helm upgrade to restore it".into()),
            )];
        }
        Err(error) => return vec![Finding::new("install", Err(error))],
    };
    let mut findings = vec![
        Finding::new("install", install.check_parts()),
        Finding::new("certificate", install.check_certificate().await),
        Finding::new("lease", install.check_lease().await),
        Finding::new("rbac", install.check_rbac().await),
        Finding::new("webhook", install.check_reach().await),
    ];
    if !install.standalone {
        return findings;
    }
    match InstalledSettings::read(cluster, Some(&install.namespace)).await {
        Ok(settings) => {
            findings.push(Finding::new("settings", check_settings(&settings)));

            if !flags.skip_pods {
                match install.check_workloads(flags.namespace.as_deref(), &settings.policy).await {
                    Ok(workload_findings) => findings.extend(workload_findings),
                    Err(error) => findings.push(Finding::new("pods", Err(error))),
                }
            }
        }
        Err(error) => findings.push(Finding::new("settings", Err(error))),
    }
    findings
}

fn check_settings(settings: &InstalledSettings) -> Checked {
    match &settings.source {
        Source::Installed { .. } => ok(settings.describe_values()),
        Source::Defaults { why } => warn(
            format!("{why}, so the defaults are assumed: {}", settings.describe_values()),
            "run the installed version of doctor as a cluster admin, or helm upgrade to restore the Deployment".into(),
        ),
    }
}

struct Install<'a> {
    cluster: &'a Cluster,
    namespace: String,
    standalone: bool,
    configurations: Vec<(Stage, Configuration)>,
}

impl<'a> Install<'a> {
    async fn find(cluster: &'a Cluster) -> cluster::Result<Option<Self>> {
        let Some(validating) = cluster.configuration(Stage::Validate).await? else { return Ok(None) };
        let service = validating.webhooks.iter().find_map(|hook| hook.client_config.service.as_ref());
        let namespace = service.map_or(NAME, |service| &service.namespace).to_owned();
        let standalone = validating.webhooks.iter().any(|hook| hook.name.starts_with("evict."));
        let mutating = cluster.configuration(Stage::Mutate).await?.map(|configuration| (Stage::Mutate, configuration));
        let configurations = mutating.into_iter().chain([(Stage::Validate, validating)]).collect();
        Ok(Some(Self { cluster, namespace, standalone, configurations }))
    }

    fn format_log_command(&self, container: &str) -> String {
        format!("kubectl -n {} logs -l app.kubernetes.io/component=server -c {container}", self.namespace)
    }

    fn check_parts(&self) -> Checked {
        if self.standalone && self.configurations.len() < Stage::BOTH.len() {
            return fail(format!("the {} is missing", Stage::Mutate.kind()), "run helm upgrade to restore it".into());
        }
        ok(format!(
            "in the namespace {}, in {} mode",
            self.namespace,
            if self.standalone { "standalone" } else { "KusionStack" }
        ))
    }

    async fn check_certificate(&self) -> Checked {
        let fix = format!(
            "the leading controller repairs this; see why it has not: {}",
            self.format_log_command("controller")
        );
        let identity =
            match Identity::read(&self.cluster.secret(&self.namespace, NAME).await?, &service_host(&self.namespace)) {
                Ok(identity) => identity,
                Err(error) => return fail(format!("the Secret {NAME} cannot be used: {error}"), fix),
            };
        for (stage, configuration) in &self.configurations {
            let path = stage.path(&identity.token);
            if let Some(hook) = configuration
                .webhooks
                .iter()
                .find(|hook| !hook.ca_bundle().starts_with(identity.ca()) || hook.path() != Some(&path))
            {
                return fail(format!("the CA bundle or the path of {} does not match the Secret", hook.name), fix);
            }
        }
        ok(format!("valid until {}, and trusted by every webhook", identity.expires))
    }

    async fn check_lease(&self) -> Checked {
        let (lease, now) = (self.cluster.lease(&self.namespace).await?, Utc::now());
        match lease.holder().filter(|_| lease.live_until(now).is_some_and(|until| now < until)) {
            Some(holder) => ok(format!("{holder} leads and is at work")),
            None => fail(
                "no controller is at work, so no pod is protected".into(),
                format!("check that the Deployment has running pods, then: {}", self.format_log_command("controller")),
            ),
        }
    }

    async fn check_rbac(&self) -> Checked {
        let mut missing = Vec::new();
        for right in rights::needed(self.standalone) {
            if !self.cluster.may(&self.namespace, &right.attributes(&self.namespace)).await? {
                missing.push(format!("{} {}", right.verb, right.resource));
            }
        }
        match missing.is_empty() {
            true => ok("the service account has the rights that it needs".into()),
            false => fail(
                format!("the service account may not {}", some_of(missing)),
                "run helm upgrade to restore the roles and their bindings".into(),
            ),
        }
    }

    /// Evicts a pod that does not exist, as a dry run. Only our webhook answers that with its name.
    async fn check_reach(&self) -> Checked {
        for (stage, _) in &self.configurations {
            match self.cluster.send_dry_run(&self.namespace, stage.probe_pod(), Verb::Evict).await {
                Err(error) if error.to_string().contains(PROBE_ACTIVE) => {}
                Err(error) if error.to_string().contains(PROBE_IDLE) => {
                    return fail(
                        "it answers, but sees no working controller".into(),
                        format!("fix the lease check first, or see: {}", self.format_log_command("webhook")),
                    );
                }
                Err(error) if !error.is_not_found() => return Err(error),
                _ => {
                    return fail(
                        format!(
                            "the API server does not reach the {stage} webhook, so every request passes unprotected"
                        ),
                        format!(
                            "check that the pods in {} are Ready, and that firewalls and network policies let the control plane reach their webhook port",
                            self.namespace
                        ),
                    );
                }
            }
        }
        ok("the API server reaches it".into())
    }
}
