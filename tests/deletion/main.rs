//! Table tests of the deletion rules. They need no cluster.

mod admission;
mod fixture;
mod ownership;
mod phases;
