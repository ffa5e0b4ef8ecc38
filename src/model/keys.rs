//! The labels, annotations and conditions that gracedelete reads and writes.

/// What all of our own keys start with.
pub const PREFIX: &str = "gracedelete.io/";

/// Label on a namespace or a pod that opts pods in or out.
pub const ENABLED: &str = "gracedelete.io/enabled";
/// Label on every opted-in pod. The DELETE webhook selects on it.
pub const PROTECTED: &str = "gracedelete.io/protected";
/// The readiness gate of releases before 0.3.0, and its condition.
pub const SERVING: &str = "gracedelete.io/serving";
/// Status condition that records a request.
pub const DELETE_REQUESTED: &str = "gracedelete.io/delete-requested";
/// Label on a draining pod. Its value is constant, as Cilium makes an identity of each label set.
pub const TO_DELETE: &str = "gracedelete.io/to-delete";
/// Annotation with the latest request in Unix nanoseconds, throttled to one write per interval.
pub const DELETE_TIMESTAMP: &str = "gracedelete.io/delete-timestamp";
/// Annotation that records how the pod's shutdown was delayed, and the hooks that were replaced.
pub const SHUTDOWN_RECORD: &str = "gracedelete.io/shutdown-record";
/// Annotation that says why the pod has less protection than it would otherwise get.
pub const FALLBACK_REASON: &str = "gracedelete.io/fallback-reason";
/// Annotation with the seconds that the sidecar, or the sleep of a release before 0.3.0, added to the grace period.
pub const SLEEP_ADDED: &str = "gracedelete.io/sleep-added";
/// Annotation with the deletion cost that the pod had before we set one. It is empty for none.
pub const OWN_DELETION_COST: &str = "gracedelete.io/own-deletion-cost";
/// Annotation on a pod that gracedelete has detached. Its value is the pod's UID, so a copy of the pod is not detached.
pub const DETACHED: &str = "gracedelete.io/detached";
/// Annotation on a detached pod whose `karpenter.sh/do-not-disrupt` is ours.
pub const HIDDEN: &str = "gracedelete.io/hidden-from-karpenter";
/// Annotation on a Rollout's ReplicaSet, with the last of its detached pods to have gone.
pub const REPLACED: &str = "gracedelete.io/replaced";
/// Annotation that overrides `drainBy`.
pub const DRAIN_BY: &str = "gracedelete.io/drain-by";
/// Annotation that overrides `drainDelay`.
pub const DRAIN_DELAY: &str = "gracedelete.io/drain-delay";
/// Annotation that overrides `deadline`.
pub const DEADLINE: &str = "gracedelete.io/deadline";
/// Annotation that overrides `replaceFirst`.
pub const REPLACE_FIRST: &str = "gracedelete.io/replace-first";
/// Annotation that overrides `addStartupProbe`.
pub const ADD_STARTUP_PROBE: &str = "gracedelete.io/add-startup-probe";
/// Annotation that names the work which SIGTERM waits for.
pub const WAIT_FOR: &str = "gracedelete.io/wait-for";
/// Annotation with the URL that the sidecar calls when the pod is deleted.
pub const NOTIFY: &str = "gracedelete.io/notify";
/// Prefix of the finalizers and annotations that keep a pod.
pub const HOLD_PREFIX: &str = "hold.gracedelete.io/";

/// The label that ties a Deployment's pod to one ReplicaSet.
pub const TEMPLATE_HASH: &str = "pod-template-hash";
/// The label with the revision of a StatefulSet's pod.
pub const REVISION_HASH: &str = "controller-revision-hash";
/// The annotation by which a ReplicaSet ranks its pods. The cheapest goes first.
pub const DELETION_COST: &str = "controller.kubernetes.io/pod-deletion-cost";
/// Its value on a held pod, so that an idle pod goes first.
pub const HELD_COST: &str = "1000000";
/// Its value on a replacement that was not needed, which goes before any other pod.
pub const SPARE_COST: &str = "-2147483647";
/// The annotation with which Karpenter plans no room for a pod.
pub const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
/// The annotation on the API server's copy of a static pod.
pub const MIRROR: &str = "kubernetes.io/config.mirror";

/// KusionStack's readiness gate.
pub const KUSIONSTACK_GATE: &str = "pod.kusionstack.io/service-ready";
/// KusionStack's timestamp annotation.
pub const KUSIONSTACK_TIMESTAMP: &str = "gracedelete.kusionstack.io/delete-timestamp";
/// Prefix of KusionStack's finalizers, which count as holds.
pub const KUSIONSTACK_HOLD_PREFIX: &str = "prot.podopslifecycle.kusionstack.io";

/// The name of the container that `wait-for` injects.
pub const SIDECAR: &str = "gracedelete-wait";
/// The annotation that keeps Istio's proxy off a port.
pub const ISTIO_SKIP_PORTS: &str = "traffic.sidecar.istio.io/excludeInboundPorts";
/// The annotation with which a pod stops Istio from routing its probes and hooks through the proxy's agent.
pub const ISTIO_REWRITE_PROBES: &str = "sidecar.istio.io/rewriteAppHTTPProbers";
