//! The reserve of the host's disk. `tests/slow` fills a real one.

use crate::rig::Rig;
use crate::shared::scenario;

scenario!(below_it, set_up -> Rig, [
    the_guest_cannot_write_more,
    no_command_that_needs_room_works,
    nothing_written_is_lost,
    writes_work_again_once_there_is_room,
]);

fn set_up() -> Rig {
    let rig = Rig::new();
    rig.write("mine", "whole\n");
    rig.line("create shell --name box -m 512m").ok();
    rig.sh("echo before > theirs").ok();
    rig.line("pause box").ok();

    // No disk has this much to spare.
    rig.write("../home/config.toml", "disk_reserve = '1000t'");
    rig
}

fn the_guest_cannot_write_more(rig: &Rig) {
    let advice = ["No space left on device", "its reserve", "disk_reserve"];
    rig.sh("echo new > mine").fails(1, &advice);
    rig.sh("echo kept > ~/small; head -c 200M /dev/zero > ~/large").fails(1, &advice);
}

fn no_command_that_needs_room_works(rig: &Rig) {
    for command in ["pause box", "fork box twin", "snapshot save box saved", "create shell --name other"] {
        rig.line(command).fails(1, &["kept in reserve", "disk_reserve"]);
    }
    assert_eq!(rig.line("ls -q").ok(), "box\n");
}

fn nothing_written_is_lost(rig: &Rig) {
    let size = rig.sh("wc -c < ~/large").ok();
    rig.line("stop box").ok();

    rig.write("../home/config.toml", "");
    assert_eq!(rig.sh("cat mine theirs ~/small; wc -c < ~/large").ok(), format!("whole\nbefore\nkept\n{size}"));
}

fn writes_work_again_once_there_is_room(rig: &Rig) {
    let roomy = rig.sh("echo new > mine; fallocate -l 200M ~/larger");
    assert_eq!((roomy.status, roomy.err.as_str()), (0, ""));
}
