//! Decides what the trash has no space for.
//!
//! The oldest go first. One that alone is over its budget pushes out no other, and has a rule of its own.

use sbx_base::size::Size;
use std::time::Duration;

/// How long a disk that is too large to keep can still be restored.
pub const GRACE: Duration = Duration::from_secs(3600);

/// For each of `disks`, which are sizes and ages with the newest first, whether it goes.
pub fn excess_disks(disks: &[(Size, Duration)], budget: Size) -> Vec<bool> {
    let mut total = 0;
    let goes = |&(size, age): &(Size, Duration)| {
        if size > budget {
            return budget == Size(0) || age > GRACE;
        }
        total += size.0;
        total > budget.0
    };
    disks.iter().map(goes).collect()
}

/// Like [`excess_disks`], for old copies. They always outlive their sandbox, so of the oversized, the newest stay.
pub fn excess_copies(copies: &[Size], budget: Size) -> Vec<bool> {
    let mut total = 0;
    let mut has_oversized = false;
    let goes = |&size: &Size| {
        if size > budget {
            return std::mem::replace(&mut has_oversized, true);
        }
        total += size.0;
        total > budget.0
    };
    copies.iter().map(goes).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const NEW: Duration = Duration::ZERO;

    #[test]
    fn the_oldest_go_until_the_rest_fit() {
        let sizes = [6, 4, 3, 1].map(Size);
        assert_eq!(excess_copies(&sizes, Size(10)), [false, false, true, true]);
        assert_eq!(excess_disks(&sizes.map(|size| (size, NEW)), Size(10)), [false, false, true, true]);
    }

    #[test]
    fn a_disk_that_is_too_large_goes_after_its_grace_and_pushes_out_no_other() {
        let disks = [(Size(11), NEW), (Size(11), 2 * GRACE), (Size(10), 3 * GRACE)];
        assert_eq!(excess_disks(&disks, Size(10)), [false, true, false]);
    }

    #[test]
    fn a_budget_of_nothing_keeps_no_disk() {
        assert_eq!(excess_disks(&[(Size(1), NEW)], Size(0)), [true]);
    }

    #[test]
    fn old_copies_that_are_too_large_stay_until_others_are() {
        assert_eq!(excess_copies(&[1, 11, 9, 12].map(Size), Size(10)), [false, false, false, true]);
    }
}
