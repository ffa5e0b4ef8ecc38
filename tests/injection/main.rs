//! What a new pod gets, checked by applying the webhook's patch to its JSON. These tests need no cluster.

mod copies;
mod fixtures;
mod hooks;
mod overrides;
mod reinvocation;
mod selection;
mod startup_probe;
