//! Which of the free GPUs a container should get: those that are best connected to each other.

use std::path::PathBuf;

use crate::inventory::Gpu;

/// One NVLink outweighs any closeness on the PCI bus.
const PER_NVLINK: usize = 100;

pub struct Placed<'a> {
    pub gpu: &'a Gpu,
    /// Its place in sysfs, below the root port and the switches that lead to it.
    pub pci_path: PathBuf,
}

impl Placed<'_> {
    fn closeness(&self, other: &Self) -> usize {
        let nvlinks = self.gpu.nvlinks.iter().filter(|peer| **peer == other.gpu.address).count();
        let steps = self.pci_path.iter().zip(&other.pci_path);
        nvlinks * PER_NVLINK + steps.take_while(|(own, theirs)| own == theirs).count()
    }
}

/// The UUIDs of `size` GPUs, the `required` ones among them. Of equally good sets it takes the one
/// that leaves the rest best connected.
pub fn preferred(free: &[Placed<'_>], required: &[String], size: usize) -> Vec<String> {
    let all = || 0..free.len();
    let to_set = |one: usize, set: &[usize]| -> usize {
        let others = set.iter().filter(|&&other| other != one);
        others.map(|&other| free[one].closeness(&free[other])).sum()
    };
    let within = |set: &[usize]| -> usize { set.iter().map(|&one| to_set(one, set)).sum() };
    let rest = |set: &[usize]| Vec::from_iter(all().filter(|one| !set.contains(one)));
    let fixed = Vec::from_iter(all().filter(|&one| required.contains(&free[one].gpu.uuid)));
    let grown_from = |seed: usize| {
        let mut set = fixed.clone();
        if set.len() < size && !set.contains(&seed) {
            set.push(seed);
        }
        while set.len() < size
            && let Some(next) = rest(&set).into_iter().rev().max_by_key(|&one| to_set(one, &set))
        {
            set.push(next);
        }
        set
    };
    let best = all().rev().map(grown_from).max_by_key(|set| (within(set), within(&rest(set))));
    best.into_iter().flatten().map(|one| free[one].gpu.uuid.clone()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// a and c are bridged, as are b and d. a and b share a PCIe switch, and e has only that with d.
    fn choose(free: &str, required: &str, size: usize) -> String {
        let cards =
            [("a", "c", "x"), ("b", "d", "x"), ("c", "a", "y"), ("d", "b", "z"), ("e", "", "z")];
        let gpus = cards.map(|(name, peer, switch)| {
            let nvlinks = vec![peer.into()];
            (Gpu { uuid: name.into(), address: name.into(), nvlinks, ..Gpu::default() }, switch)
        });
        let free = gpus.iter().filter(|(gpu, _)| free.contains(&gpu.uuid));
        let placed = free
            .map(|(gpu, switch)| Placed { gpu, pci_path: [switch, &*gpu.uuid].iter().collect() });
        let required = Vec::from_iter(required.chars().map(String::from));
        let mut chosen = preferred(&Vec::from_iter(placed), &required, size);
        chosen.sort();
        chosen.concat()
    }

    #[test]
    fn nvlink_counts_first_and_then_a_shared_switch() {
        assert_eq!(choose("abcd", "", 2), "ac");
        assert_eq!(choose("abde", "", 2), "bd");
        assert_eq!(choose("ade", "", 2), "de");
        assert_eq!(choose("abcd", "d", 2), "bd");
        assert_eq!(choose("abcde", "", 4), "abcd");
    }

    #[test]
    fn a_single_gpu_is_not_taken_from_a_pair() {
        assert_eq!(choose("abc", "", 1), "b");
        assert_eq!(choose("abc", "c", 1), "c");
        assert_eq!(choose("", "", 1), "");
    }
}
