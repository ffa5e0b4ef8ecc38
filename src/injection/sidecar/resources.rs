//! The sidecar's requests and limits, fitted to its pod and to the namespace's LimitRanges.

use strum::VariantArray;

use crate::model::resources::{
    LimitRange, LimitRangeItem, LimitType, PodResources, Quantity, Resource, ResourceList, ResourceRequirements,
};

/// The constraint that leaves too little of a resource for the sidecar.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ResourceShortage {
    #[error("the LimitRange {name} leaves {available} of {resource}, and the sidecar needs {required}")]
    LimitRange { name: String, resource: Resource, available: Quantity, required: Quantity },
    #[error("the pod's spec.resources leave {available} of {resource}, and the sidecar needs {required}")]
    PodLevel { resource: Resource, available: Quantity, required: Quantity },
}

/// Adapts the `configured` resources so that the API server admits the pod, and its QoS class does not change.
pub fn fit_resources(
    configured: &ResourceRequirements,
    pod: &PodResources,
    limit_ranges: &[&LimitRange],
) -> Result<ResourceRequirements, ResourceShortage> {
    let mut fitted = ResourceRequirements::default();
    for &resource in Resource::VARIANTS {
        let constraints = Constraints { resource, pod, limit_ranges };
        let limit = constraints.choose_limit(configured)?;
        let request = constraints.choose_request(configured, limit);
        constraints.check_pod_totals(request.unwrap_or_default(), limit.unwrap_or_default())?;
        (fitted.requests[resource], fitted.limits[resource]) = (request, limit);
    }
    Ok(fitted)
}

/// Under a lower limit the container runtime cannot start the sidecar, or its own hook in time.
fn get_minimum_limit(resource: Resource) -> Quantity {
    match resource {
        Resource::Cpu => Quantity(20),
        Resource::Memory => Quantity::from_mebibytes(16),
        Resource::EphemeralStorage => Quantity::from_mebibytes(1),
    }
}

struct Constraints<'a> {
    resource: Resource,
    pod: &'a PodResources,
    limit_ranges: &'a [&'a LimitRange],
}

impl Constraints<'_> {
    /// Yields one field of each item of `limit_type` that sets it for the resource, with the LimitRange's name.
    fn find_values(
        &self,
        limit_type: LimitType,
        field: fn(&LimitRangeItem) -> &ResourceList,
    ) -> impl Iterator<Item = (Quantity, &str)> {
        self.limit_ranges.iter().flat_map(move |range| {
            let items = range.items.iter().filter(move |item| item.r#type == limit_type);
            items.filter_map(move |item| Some((field(item)[self.resource]?, &*range.name)))
        })
    }

    fn find_container_value(&self, field: fn(&LimitRangeItem) -> &ResourceList) -> Option<Quantity> {
        self.find_values(LimitType::Container, field).map(|(value, _)| value).max()
    }

    /// The most that the containers' requests may sum to. Without a pod-level request, that is the pod-level limit.
    fn get_pod_level_budget(&self) -> Option<Quantity> {
        self.pod.pod_level.requests[self.resource].or(self.pod.pod_level.limits[self.resource])
    }

    /// The sidecar has a limit where the pod's containers do, since a quota or a policy may require one of each.
    fn choose_limit(&self, configured: &ResourceRequirements) -> Result<Option<Quantity>, ResourceShortage> {
        let resource = self.resource;
        let follows_containers =
            self.pod.container_totals.limits[resource].is_some() && self.get_pod_level_budget().is_none();
        let is_required = self.find_container_value(|item| &item.default).is_some()
            || self.find_container_value(|item| &item.max_limit_request_ratio).is_some();
        if !follows_containers && !is_required {
            return Ok(None);
        }
        let required = get_minimum_limit(resource).max(self.find_container_value(|item| &item.min).unwrap_or_default());
        let preferred = configured.limits[resource].or(self.find_container_value(|item| &item.default));
        let mut limit = preferred.max(configured.requests[resource]).unwrap_or_default().max(required);
        if let Some((available, name)) = self.find_values(LimitType::Container, |item| &item.max).min() {
            self.check_limit_range(name, available, required)?;
            limit = limit.min(available);
        }
        if let Some(available) = self.pod.pod_level.limits[resource] {
            self.check_pod_level(available, required)?;
            limit = limit.min(available);
        }
        Ok(Some(limit))
    }

    /// The sidecar has a request where the pod's containers do, since an HPA requires one of each.
    fn choose_request(&self, configured: &ResourceRequirements, limit: Option<Quantity>) -> Option<Quantity> {
        let resource = self.resource;
        let has_pod_level_budget = self.get_pod_level_budget().is_some();
        // A request that is left out would be defaulted, to the limit or by a LimitRange.
        let is_required = limit.is_some() || self.find_container_value(|item| &item.default_request).is_some();
        if !is_required && (has_pod_level_budget || self.pod.container_totals.requests[resource].is_none()) {
            return None;
        }
        let preferred = match resource {
            _ if has_pod_level_budget => None,
            Resource::Cpu | Resource::Memory if self.pod.is_guaranteed => limit,
            _ => configured.requests[resource],
        };
        // The pod's ratio stays within a bound if the sidecar's does too.
        let ratios = [LimitType::Container, LimitType::Pod]
            .into_iter()
            .flat_map(|limit_type| self.find_values(limit_type, |item| &item.max_limit_request_ratio));
        let minimum_for_ratio = limit
            .zip(ratios.min())
            .map(|(limit, (ratio, _))| Quantity(limit.0.saturating_mul(1000).div_ceil(ratio.0.max(1))));
        let request = preferred.max(minimum_for_ratio).max(self.find_container_value(|item| &item.min));
        let request = match request.unwrap_or_default() {
            // Kubernetes warns of a fraction of a byte.
            request if resource != Resource::Cpu => Quantity(request.0.div_ceil(1000).saturating_mul(1000)),
            request => request,
        };
        Some(limit.map_or(request, |limit| request.min(limit)))
    }

    /// The sidecar is the last init container, so it adds to the running containers and not to the init phase's peak.
    fn check_pod_totals(&self, request: Quantity, limit: Quantity) -> Result<(), ResourceShortage> {
        let (resource, totals) = (self.resource, &self.pod.container_totals);
        let total_requests = totals.requests[resource].unwrap_or_default();
        if let Some(budget) = self.get_pod_level_budget() {
            self.check_pod_level(budget.saturating_sub(total_requests), request)?;
        }
        // A LimitRange compares a pod-level value in place of the containers' sum.
        let Some((maximum, name)) = self.find_values(LimitType::Pod, |item| &item.max).min() else { return Ok(()) };
        if self.pod.pod_level.limits[resource].is_none() {
            self.check_limit_range(name, maximum.saturating_sub(totals.limits[resource].unwrap_or_default()), limit)?;
        }
        if self.get_pod_level_budget().is_none() {
            self.check_limit_range(name, maximum.saturating_sub(total_requests), request)?;
        }
        Ok(())
    }

    fn check_limit_range(&self, name: &str, available: Quantity, required: Quantity) -> Result<(), ResourceShortage> {
        if required > available {
            return Err(ResourceShortage::LimitRange {
                name: name.into(),
                resource: self.resource,
                available,
                required,
            });
        }
        Ok(())
    }

    fn check_pod_level(&self, available: Quantity, required: Quantity) -> Result<(), ResourceShortage> {
        if required > available {
            return Err(ResourceShortage::PodLevel { resource: self.resource, available, required });
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    /// Reads `CPU_REQUEST/CPU_LIMIT MEMORY_REQUEST/MEMORY_LIMIT`, in which `-` is unset.
    fn parse_resources(text: &str) -> ResourceRequirements {
        let mut resources = ResourceRequirements::default();
        for (&resource, pair) in Resource::VARIANTS.iter().zip(text.split_whitespace()) {
            let (request, limit) = pair.split_once('/').unwrap();
            (resources.requests[resource], resources.limits[resource]) = (request.parse().ok(), limit.parse().ok());
        }
        resources
    }

    const CHART_DEFAULT: &str = "1m/50m 8Mi/32Mi";

    fn fit(configured: &str, container: &str, pod_level: &str, items: Value) -> Result<ResourceRequirements, String> {
        let pod = PodResources::new(parse_resources(pod_level), [(&parse_resources(container), true)].into_iter());
        let range = LimitRange { namespace: "shop".into(), name: "limits".into(), items: from_value(items).unwrap() };
        fit_resources(&parse_resources(configured), &pod, &[&range]).map_err(|shortage| shortage.to_string())
    }

    #[test]
    fn sidecar_keeps_the_pods_qos_class_and_sets_only_what_its_containers_set() {
        for (container, expected) in [
            ("", ""),
            ("100m/- 128Mi/-", "1m/- 8Mi/-"),
            ("100m/- 128Mi/128Mi", "1m/- 8Mi/32Mi"),
            ("100m/1 128Mi/1Gi", "1m/50m 8Mi/32Mi"),
            ("1/1 1Gi/1Gi", "50m/50m 32Mi/32Mi"),
            ("1/1 1Gi/1Gi 1Gi/1Gi", "50m/50m 32Mi/32Mi 0/1Mi"),
        ] {
            assert_eq!(fit(CHART_DEFAULT, container, "", json!([])), Ok(parse_resources(expected)), "{container}");
        }
    }

    #[test]
    fn configured_limit_is_raised_to_the_request_and_to_a_usable_minimum() {
        for (configured, expected) in
            [("100m/50m 8Mi/32Mi", "100m/100m 8Mi/32Mi"), ("1m/1m 1Mi/32m", "1m/20m 1Mi/16Mi"), ("", "0/20m 0/16Mi")]
        {
            assert_eq!(fit(configured, "100m/1 1Gi/2Gi", "", json!([])), Ok(parse_resources(expected)), "{configured}");
        }
    }

    #[test]
    fn sidecar_satisfies_a_limit_range() {
        let minimum = json!({"cpu": "100m", "memory": "64Mi"});
        for (item, container, expected) in [
            (json!({"type": "Container", "min": minimum, "defaultRequest": minimum}), "1/- 1Gi/-", "100m/- 64Mi/-"),
            (json!({"type": "Container", "min": minimum}), "1/1 1Gi/1Gi", "100m/100m 64Mi/64Mi"),
            (json!({"type": "Container", "max": {"cpu": "30m"}}), "10m/30m", "1m/30m"),
            (json!({"type": "Container", "default": {"cpu": "1"}, "defaultRequest": {"cpu": "1"}}), "", "1m/50m"),
            (json!({"type": "Container", "maxLimitRequestRatio": {"cpu": "4"}}), "1/2", "13m/50m"),
            (json!({"type": "Pod", "maxLimitRequestRatio": {"memory": "3"}}), "-/- 1Gi/2Gi", "-/- 11184811/32Mi"),
            (json!({"type": "Pod", "max": {"cpu": "1050m"}}), "500m/1", "1m/50m"),
            (json!({"type": "PersistentVolumeClaim", "min": {"storage": "1Gi", "cpu": "1"}}), "1/-", "1m/-"),
        ] {
            assert_eq!(fit(CHART_DEFAULT, container, "", json!([item])), Ok(parse_resources(expected)), "{item}");
        }
    }

    #[test]
    fn sidecar_shares_pod_level_resources() {
        let defaults = json!([{"type": "Container", "default": {"cpu": "1"}, "defaultRequest": {"cpu": "1"}}]);
        for (pod_level, container, items, expected) in [
            ("1/1 1Gi/1Gi", "1/1 1Gi/1Gi", json!([]), ""),
            ("-/1 -/1Gi", "", json!([]), ""),
            ("-/1 -/1Gi", "100m/- 128Mi/-", json!([]), ""),
            ("1/1", "1/- 1Gi/1Gi", json!([]), "-/- 8Mi/32Mi"),
            ("1/1", "1/1", defaults, "0/50m"),
            ("1/1", "1/1", json!([{"type": "Pod", "max": {"cpu": "1"}}]), ""),
        ] {
            let fitted = fit(CHART_DEFAULT, container, pod_level, items);
            assert_eq!(fitted, Ok(parse_resources(expected)), "{pod_level}, {container}");
        }
    }

    #[test]
    fn shortage_names_the_constraint_and_the_quantities() {
        let minimum = json!({"cpu": "100m"});
        for (item, pod_level, expected) in [
            (
                json!({"type": "Pod", "max": {"cpu": "1"}}),
                "",
                "the LimitRange limits leaves 0 of cpu, and the sidecar needs 50m",
            ),
            (
                json!({"type": "Container", "max": {"memory": "12Mi"}}),
                "",
                "the LimitRange limits leaves 12Mi of memory, and the sidecar needs 16Mi",
            ),
            (
                json!({"type": "Container", "min": minimum, "defaultRequest": minimum}),
                "550m/1",
                "the pod's spec.resources leave 50m of cpu, and the sidecar needs 100m",
            ),
        ] {
            assert_eq!(fit(CHART_DEFAULT, "500m/1 8Mi/12Mi", pod_level, json!([item])), Err(expected.into()));
        }
    }
}
