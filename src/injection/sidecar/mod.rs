//! Whether a pod gets the sidecar that `wait-for` and `notify` ask for, and with what settings.

mod inject;
mod obstacle;
mod resources;
#[cfg(test)]
mod tests;

pub use self::{inject::inject_sidecar, obstacle::SidecarObstacle, resources::ResourceShortage};
use self::{obstacle::check_pod, resources::fit_resources};
use super::{delay::get_sleep_seconds, protection::get_delay_seconds, traffic::list_serving_containers};
use crate::{
    config::{
        duration,
        overrides::{Annotation, find_annotation},
        settings::{PodSettings, Settings},
        wait_for::{self, LocalUrl, NOTIFY_TIMEOUT, Work},
    },
    model::{keys, pod::Pod, resources::ResourceRequirements, snapshot::NamespaceSnapshot},
};

/// The sidecar that a pod gets. At least one of `work` and `notify_urls` is not empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SidecarPlan {
    pub work: Vec<Work>,
    pub notify_urls: Vec<LocalUrl>,
    /// The longest sleep of a serving container, which the wait replaces.
    pub replaced_sleep_seconds: i64,
    /// The minimum length of the wait.
    pub drain_delay_seconds: i64,
    /// The maximum length of the wait.
    pub deadline_seconds: i64,
    pub resources: ResourceRequirements,
}

/// Returns `None` if the pod does not ask for the sidecar. `pod` is as its author wrote it: see `restore_original`.
pub fn plan_sidecar(
    pod: &Pod,
    pod_settings: &PodSettings,
    namespace: &NamespaceSnapshot,
    settings: &Settings,
) -> Option<Result<SidecarPlan, SidecarObstacle>> {
    let request = SidecarRequest::read(pod, namespace);
    if request.valid_annotation.is_none() {
        let (annotation, error) = request.invalid_annotations.into_iter().next()?;
        return Some(Err(SidecarObstacle::InvalidValue { key: annotation.key.into(), error }));
    }
    Some(request.build_plan(pod, pod_settings, namespace, settings))
}

/// One line for each of the two annotations that has no effect, with the cause and the fix.
pub fn list_sidecar_warnings(
    pod: &Pod,
    pod_settings: &PodSettings,
    namespace: &NamespaceSnapshot,
    settings: &Settings,
) -> Vec<String> {
    let request = SidecarRequest::read(pod, namespace);
    let invalid = request.invalid_annotations.iter().map(|(annotation, error)| annotation.format_ignored(error));
    let mut warnings: Vec<_> = invalid.collect();
    if let Some(annotation) = request.valid_annotation
        && let Err(obstacle) = request.build_plan(pod, pod_settings, namespace, settings)
    {
        warnings.push(annotation.format_ignored(format_args!("{obstacle}; {}", obstacle.get_fix())));
    }
    warnings
}

/// The values of `wait-for` and `notify`. An invalid one does not disable the other.
#[derive(Default)]
struct SidecarRequest<'a> {
    work: Vec<Work>,
    notify_urls: Vec<LocalUrl>,
    /// The first annotation that was parsed.
    valid_annotation: Option<Annotation<'a>>,
    invalid_annotations: Vec<(Annotation<'a>, wait_for::Error)>,
}

impl<'a> SidecarRequest<'a> {
    fn read(pod: &'a Pod, namespace: &'a NamespaceSnapshot) -> Self {
        let mut request = Self::default();
        request.work = request.parse(find_annotation(pod, namespace, keys::WAIT_FOR), wait_for::parse);
        request.notify_urls = request.parse(find_annotation(pod, namespace, keys::NOTIFY), wait_for::parse_notify);
        request
    }

    /// The value `none` lets a pod opt out of its namespace's annotation.
    fn parse<T>(
        &mut self,
        annotation: Option<Annotation<'a>>,
        parse_list: fn(&str) -> Result<Vec<T>, wait_for::Error>,
    ) -> Vec<T> {
        let is_none = |annotation: &Annotation| duration::unquote(annotation.value).eq_ignore_ascii_case("none");
        let Some(annotation) = annotation.filter(|annotation| !is_none(annotation)) else { return Vec::new() };
        match parse_list(annotation.value) {
            Ok(list) => {
                self.valid_annotation.get_or_insert(annotation);
                list
            }
            Err(error) => {
                self.invalid_annotations.push((annotation, error));
                Vec::new()
            }
        }
    }

    fn build_plan(
        self,
        pod: &Pod,
        pod_settings: &PodSettings,
        namespace: &NamespaceSnapshot,
        settings: &Settings,
    ) -> Result<SidecarPlan, SidecarObstacle> {
        let Self { work, notify_urls, .. } = self;
        let mut resources = ResourceRequirements::default();
        // On a reinvocation, or in a copy, the sidecar is already there and stays as it is.
        if pod.spec.sidecar_path.is_none() {
            let template = settings.sidecar.as_ref().ok_or(SidecarObstacle::NoImage)?;
            check_pod(&pod.spec, &work, settings.sidecar_port)?;
            let limit_ranges: Vec<_> = namespace.limit_ranges.values().collect();
            resources = fit_resources(&template.resources, &pod.spec.resources, &limit_ranges)?;
        }
        let serving_sleeps = list_serving_containers(pod, namespace)
            .into_iter()
            .map(|container| get_sleep_seconds(container, pod.spec.get_grace_seconds()));
        let replaced_sleep_seconds = serving_sleeps.max().unwrap_or(0);
        let drain_delay_seconds = get_delay_seconds(pod, pod_settings).max(replaced_sleep_seconds);
        let mut deadline_seconds = duration::seconds(pod_settings.deadline);
        if work.is_empty() {
            deadline_seconds = deadline_seconds.min(NOTIFY_TIMEOUT.as_secs().cast_signed());
        }
        deadline_seconds = deadline_seconds.max(drain_delay_seconds);
        Ok(SidecarPlan { work, notify_urls, replaced_sleep_seconds, drain_delay_seconds, deadline_seconds, resources })
    }
}
