//! A bound on connections that one address cannot use to shut out another.

use std::{cell::RefCell, collections::BTreeMap, net::IpAddr};

use tokio::sync::oneshot;

/// Which connection goes, of the address that has the most.
#[derive(Clone, Copy)]
pub enum Evict {
    Oldest,
    Newest,
}

pub struct Slots {
    most: usize,
    evict: Evict,
    /// Oldest first. Dropping a sender evicts its connection, and a closed one has ended by itself.
    taken: RefCell<Vec<(IpAddr, oneshot::Sender<()>)>>,
}

impl Slots {
    pub fn new(most: usize, evict: Evict) -> Self {
        Self { most, evict, taken: RefCell::default() }
    }

    /// Runs `task` in a slot. `None` means that it was evicted.
    pub async fn run<T>(&self, caller: IpAddr, task: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            _ = self.take(caller) => None,
            done = task => Some(done),
        }
    }

    fn take(&self, caller: IpAddr) -> oneshot::Receiver<()> {
        let (sender, evicted) = oneshot::channel();
        let mut taken = self.taken.borrow_mut();
        taken.retain(|(_, sender)| !sender.is_closed());
        taken.push((caller, sender));
        if taken.len() > self.most {
            let mut shares = BTreeMap::<IpAddr, usize>::new();
            taken.iter().for_each(|(address, _)| *shares.entry(*address).or_default() += 1);
            let largest = shares.values().max();
            let has_most = |(address, _): &(IpAddr, _)| shares.get(address) == largest;
            let victim = match self.evict {
                Evict::Oldest => taken.iter().position(has_most),
                Evict::Newest => taken.iter().rposition(has_most),
            };
            if let Some(victim) = victim {
                taken.remove(victim);
            }
        }
        evicted
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot::error::TryRecvError;

    use super::*;

    fn evicted(evict: Evict, callers: &[u8]) -> Vec<usize> {
        let slots = Slots::new(3, evict);
        let mut taken: Vec<_> = callers.iter().map(|last| slots.take([127, 0, 0, *last].into())).collect();
        (0..callers.len()).filter(|index| taken[*index].try_recv() == Err(TryRecvError::Closed)).collect()
    }

    #[test]
    fn the_address_with_the_most_slots_loses_one() {
        assert_eq!(evicted(Evict::Oldest, &[1, 2, 2, 2, 2]), [1, 2]);
        assert_eq!(evicted(Evict::Newest, &[2, 2, 2, 1, 2]), [2, 4]);
    }

    #[test]
    fn a_connection_that_ends_frees_its_slot() {
        let (slots, caller) = (Slots::new(1, Evict::Newest), [127, 0, 0, 1].into());
        drop(slots.take(caller));
        assert_eq!(slots.take(caller).try_recv(), Err(TryRecvError::Empty));
    }
}
