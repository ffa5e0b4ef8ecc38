//! The resource defaults that the API server applies before it calls a webhook. A template has none of them yet.

use strum::VariantArray;

use crate::model::resources::{LimitRange, LimitType, PodResources, Resource, ResourceList, ResourceRequirements};

/// A container's resources as its template states them.
#[derive(Clone, Debug)]
pub struct ContainerResources {
    pub requirements: ResourceRequirements,
    /// It is not an init container that exits.
    pub keeps_running: bool,
}

fn fill_missing(list: &mut ResourceList, defaults: ResourceList) {
    for &resource in Resource::VARIANTS {
        list[resource] = list[resource].or(defaults[resource]);
    }
}

/// Completes a LimitRange from a manifest. One from the API server stays unchanged.
pub fn complete_limit_range(range: &mut LimitRange) {
    for item in range.items.iter_mut().filter(|item| item.r#type == LimitType::Container) {
        fill_missing(&mut item.default, item.max);
        fill_missing(&mut item.default_request, item.default);
        fill_missing(&mut item.default_request, item.min);
    }
}

/// A missing request defaults to the container's limit, and then the LimitRanges fill in what is still missing.
pub fn compute_pod_resources<'a>(
    pod_level: ResourceRequirements,
    containers: &[ContainerResources],
    limit_ranges: impl Iterator<Item = &'a LimitRange>,
) -> PodResources {
    let mut containers = containers.to_vec();
    for ContainerResources { requirements, .. } in &mut containers {
        fill_missing(&mut requirements.requests, requirements.limits);
    }
    for item in limit_ranges.flat_map(|range| &range.items).filter(|item| item.r#type == LimitType::Container) {
        for ContainerResources { requirements, .. } in &mut containers {
            fill_missing(&mut requirements.limits, item.default);
            fill_missing(&mut requirements.requests, item.default_request);
        }
    }
    PodResources::new(pod_level, containers.iter().map(|container| (&container.requirements, container.keeps_running)))
}
