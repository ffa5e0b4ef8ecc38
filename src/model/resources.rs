//! Compute resources: quantities, a pod's totals, and LimitRanges.

use std::{
    fmt,
    ops::{Index, IndexMut},
    str::FromStr,
    sync::Arc,
};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A resource quantity in thousandths of its unit, which is the precision at which Kubernetes compares them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Quantity(pub u64);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected a quantity such as 50m, 0.5 or 32Mi")]
pub struct InvalidQuantity;

const BINARY_SUFFIXES: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
/// From 10^-9 to 10^18, in steps of 1000.
const DECIMAL_SUFFIXES: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];

impl Quantity {
    pub const fn from_mebibytes(mebibytes: u64) -> Self {
        Self((mebibytes << 20) * 1000)
    }

    pub fn saturating_add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }

    pub fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl FromStr for Quantity {
    type Err = InvalidQuantity;

    fn from_str(text: &str) -> Result<Self, InvalidQuantity> {
        let text = text.trim();
        let (number, suffix) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
        let find_suffix = |suffixes: &[&str]| Some(suffixes.iter().position(|known| *known == suffix)? as i32);
        let scale = match find_suffix(&DECIMAL_SUFFIXES) {
            Some(index) => 1000_f64.powi(index - 2),
            None => 1000.0 * 1024_f64.powi(find_suffix(&BINARY_SUFFIXES).ok_or(InvalidQuantity)? + 1),
        };
        let number: f64 = number.parse().map_err(|_| InvalidQuantity)?;
        // The cast saturates. A negative quantity, which only an invalid pod has, becomes zero.
        Ok(Self((number * scale).round() as u64))
    }
}

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            0 => f.write_str("0"),
            value if value.is_multiple_of(Self::from_mebibytes(1).0) => write!(f, "{}Mi", (value / 1000) >> 20),
            value if value.is_multiple_of(1000) => write!(f, "{}", value / 1000),
            value => write!(f, "{value}m"),
        }
    }
}

impl Serialize for Quantity {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct QuantityVisitor;
        impl de::Visitor<'_> for QuantityVisitor {
            type Value = Quantity;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a quantity such as 50m, 0.5 or 32Mi")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Quantity, E> {
                text.parse().map_err(E::custom)
            }

            fn visit_u64<E: de::Error>(self, number: u64) -> Result<Quantity, E> {
                Ok(Quantity(number.saturating_mul(1000)))
            }

            fn visit_f64<E: de::Error>(self, number: f64) -> Result<Quantity, E> {
                self.visit_str(&number.to_string())
            }
        }
        deserializer.deserialize_any(QuantityVisitor)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Resource {
    Cpu,
    Memory,
    EphemeralStorage,
}

/// A quantity for each [`Resource`]. Extended resources are skipped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct ResourceList {
    #[serde(skip_serializing_if = "Option::is_none")]
    cpu: Option<Quantity>,
    #[serde(skip_serializing_if = "Option::is_none")]
    memory: Option<Quantity>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ephemeral_storage: Option<Quantity>,
}

impl Index<Resource> for ResourceList {
    type Output = Option<Quantity>;

    fn index(&self, resource: Resource) -> &Option<Quantity> {
        match resource {
            Resource::Cpu => &self.cpu,
            Resource::Memory => &self.memory,
            Resource::EphemeralStorage => &self.ephemeral_storage,
        }
    }
}

impl IndexMut<Resource> for ResourceList {
    fn index_mut(&mut self, resource: Resource) -> &mut Option<Quantity> {
        match resource {
            Resource::Cpu => &mut self.cpu,
            Resource::Memory => &mut self.memory,
            Resource::EphemeralStorage => &mut self.ephemeral_storage,
        }
    }
}

impl ResourceList {
    fn add(&mut self, other: &Self) {
        for &resource in <Resource as strum::VariantArray>::VARIANTS {
            self[resource] = self[resource].into_iter().chain(other[resource]).reduce(Quantity::saturating_add);
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct ResourceRequirements {
    pub requests: ResourceList,
    pub limits: ResourceList,
}

impl ResourceRequirements {
    fn is_guaranteed(&self) -> bool {
        [Resource::Cpu, Resource::Memory].into_iter().all(|resource| {
            self.limits[resource] > Some(Quantity(0)) && self.requests[resource] == self.limits[resource]
        })
    }
}

/// A pod's resources, summed over its containers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodResources {
    /// The sum over the containers that run side by side, which includes native sidecars.
    pub container_totals: ResourceRequirements,
    /// `spec.resources`.
    pub pod_level: ResourceRequirements,
    /// The containers' own resources put the pod in the Guaranteed QoS class.
    pub is_guaranteed: bool,
}

impl PodResources {
    /// `containers` yields each container's resources, and whether it keeps running after the pod's initialization.
    pub fn new<'a>(
        pod_level: ResourceRequirements,
        containers: impl Iterator<Item = (&'a ResourceRequirements, bool)>,
    ) -> Self {
        let mut summary = Self { pod_level, is_guaranteed: true, ..Self::default() };
        for (resources, keeps_running) in containers {
            summary.is_guaranteed &= resources.is_guaranteed();
            if keeps_running {
                summary.container_totals.requests.add(&resources.requests);
                summary.container_totals.limits.add(&resources.limits);
            }
        }
        summary
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LimitRange {
    pub namespace: Arc<str>,
    pub name: Arc<str>,
    pub items: Vec<LimitRangeItem>,
}

/// The API server has filled in the defaults: `default` from `max`, and `default_request` from `default` or `min`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LimitRangeItem {
    pub r#type: LimitType,
    pub min: ResourceList,
    pub max: ResourceList,
    pub default: ResourceList,
    pub default_request: ResourceList,
    pub max_limit_request_ratio: ResourceList,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum LimitType {
    Container,
    Pod,
    #[default]
    #[serde(other)]
    Other,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantity_parses_every_suffix_and_prints_in_its_shortest_form() {
        for (text, expected) in [
            ("100m", "100m"),
            (" 0.1 ", "100m"),
            ("+.5", "500m"),
            ("2", "2"),
            ("1500m", "1500m"),
            ("250000u", "250m"),
            ("1e3", "1000"),
            ("129M", "129000000"),
            ("1E", "18446744073709551615m"),
            ("0.5Gi", "512Mi"),
            ("1Ki", "1024"),
            ("-1", "0"),
        ] {
            assert_eq!(text.parse::<Quantity>().map(|it| it.to_string()).as_deref(), Ok(expected), "{text}");
        }
        for text in ["", "Mi", "32MB", "32mi", "1 Gi", "1,5", "NaN", "inf"] {
            assert_eq!(text.parse::<Quantity>(), Err(InvalidQuantity), "{text}");
        }
    }
}
