//! The same work at a large size and at a tenth of that. There is no VM.

use crate::fake_vm::{self, FakeVm};
use crate::figures::{Must, Unit, compare, interleave, seconds, spread};
use crate::file_server::{Share, fill};
use crate::process::{peak_memory, run_quietly};
use crate::proxy::Brokered;
use crate::rig::Rig;
use crate::web::Server;
use std::process::Stdio;

const ROUNDS: usize = 3;
/// The large size first.
const SCALES: [usize; 2] = [10, 1];

fn report(work: &str, [large, small]: &[Vec<f64>; 2]) {
    compare(work, large, ("a tenth of that", small), Unit::Seconds, Must::AtMost(10.0));
}

fn files() {
    fake_vm::pass_self_check();
    let rigs = SCALES.map(|scale| {
        let rig = Rig::new();
        fill(&rig.workspace, 50_000 * scale, |_| String::new());
        rig
    });
    let [starts, look_ups] = interleave(ROUNDS, |side| {
        let rig = &rigs[side];
        let mut guest = None;
        let start = seconds(|| guest = Some(fake_vm::start(rig, "", FakeVm::mock_guest)));
        let look_ups = seconds(|| Share::of_sbx(&guest.as_ref().unwrap().files).look_up_all(50_000 * SCALES[side]));
        rig.line("rm -f box").ok();
        [start, look_ups]
    });
    report("The host's part of a start, with 500,000 files", &starts);
    report("Looking all of them up", &look_ups);
}

fn rules(server: &Server) {
    let sandboxes = SCALES.map(|scale| {
        let rig = Rig::new();
        let rule = |number| format!("[[rule]]\neffect = \"allow\"\nnetwork = \"*.site-{number}.test\"\n");
        rig.write("../home/policy.toml", &String::from_iter((0..1000 * scale).map(rule)));
        Brokered::start(rig, server)
    });
    let [checks, requests] = interleave(ROUNDS, |side| {
        let it = &sandboxes[side];
        let check = seconds(|| it.rig.line("policy check network a.site-999.test").ok());
        [check, spread(&it.run(it.client.clone().latencies()))[1]]
    });
    report("`sbx policy check` with 10,000 rules", &checks);
    report("A request under them", &requests);
}

fn audit(server: &Server) {
    let sandboxes = SCALES.map(|scale| {
        let it = Brokered::start(Rig::new(), server);
        // Each request makes three records: the use of its secret, its start and its end.
        it.run(it.client.clone().load(34, 1000 * scale));
        it
    });
    let commands: [&[&str]; 2] = [&["audit", "verify"], &["audit", "box", "--json"]];
    let [verified, listed] = interleave(ROUNDS, |side| {
        commands.map(|words| seconds(|| run_quietly(sandboxes[side].rig.command(words).stderr(Stdio::null()))))
    });
    report("`sbx audit verify` of a million records", &verified);
    report("`sbx audit --json` of them", &listed);
}

fn traffic(server: &Server) {
    let it = Brokered::start(Rig::new(), server);
    let [times, peaks] = interleave::<2, _>(ROUNDS, |side| {
        let mut time = 0.0;
        let peak = peak_memory(it.supervisor, || time = it.run(it.client.clone().download(1024 * SCALES[side])));
        [time, peak]
    });
    report("A download of 10 GiB", &times);
    // The allocator's own unsteadiness takes the slack.
    compare("The proxy's peak memory in it", &peaks[0], ("a tenth of that", &peaks[1]), Unit::Bytes, Must::AtMost(1.1));
    let [times] = interleave(ROUNDS, |side| [it.run(it.client.clone().load(100 * SCALES[side], 10))]);
    report("1,000 open connections, ten requests on each", &times);
}

pub fn measure() {
    let server = Server::start();
    files();
    rules(&server);
    audit(&server);
    traffic(&server);
}
