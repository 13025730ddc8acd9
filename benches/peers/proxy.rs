//! The proxy, with a key to put in and the audit log on, beside mitmproxy and beside no proxy. There is no VM.

use crate::echo::Typist;
use crate::fake_vm::{self, FakeVm, Guest};
use crate::figures::{Must, Unit, compare, interleave, spread};
use crate::process::{Running, cpu_seconds};
use crate::rig::{self, Rig};
use crate::tools;
use crate::web::{Client, HOST, KEY, RequestRoute, Server, start_relay};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

const CONNECTIONS: usize = 32;
const ROUNDS: usize = 5;
const RELAY: &str = "a relay that only copies bytes";

/// A sandbox whose secret is for the server.
pub struct Brokered {
    pub rig: Rig,
    guest: Guest,
    pub client: Client,
    pub supervisor: i32,
}

impl Brokered {
    pub fn start(mut rig: Rig, server: &Server) -> Self {
        rig.line("prepare").ok();
        rig.write("../roots.pem", &server.authority);
        rig.env.push(("SSL_CERT_FILE", rig.root.join("roots.pem").to_str().unwrap().into()));
        rig.piped(&format!("secret set-custom --env BENCH_KEY --host {HOST} --value-stdin"), KEY).ok();
        let flags = format!("--allow-network {HOST} --add-host {HOST}=127.0.0.1:{}", server.port);
        let guest = fake_vm::start(&rig, &flags, FakeVm::mock_guest);
        let env: serde_json::Value = serde_json::from_str(&rig.line("exec box env").ok()).unwrap();
        let client = Client::new(
            RequestRoute::Channel(guest.channel.clone()),
            guest.roots.get().unwrap(),
            env["BENCH_KEY"].as_str().unwrap(),
        );
        Self { supervisor: rig.pids("box")[0], rig, guest, client }
    }

    /// On the thread that has the channel, as in a guest's init.
    pub fn run<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> T {
        self.guest.runtime.block_on(self.guest.runtime.spawn(work)).unwrap()
    }
}

fn start_mitmproxy(rig: &Rig, server: &Server) -> (Running, Client) {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    rig.write("../addon.py", include_str!("addon.py"));
    let options = "-q --listen-host 127.0.0.1 -s addon.py --set confdir=mitmproxy --set stream_large_bodies=1m \
        --set ssl_verify_upstream_trusted_ca=roots.pem --listen-port";
    let mut command = Command::new(tools::mitmdump());
    command.args(options.split(' ')).arg(port.to_string()).current_dir(&rig.root).env("BENCH_KEY", KEY);
    let running = Running::start(&mut command);
    rig::eventually("mitmproxy listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    let authority = rig.read("../mitmproxy/mitmproxy-ca-cert.pem");
    (running, Client::new(RequestRoute::Proxy(port, server.port), &authority, "placeholder"))
}

pub fn measure() {
    let server = Server::start();
    let ours = Brokered::start(Rig::new(), &server);
    let (mitmproxy, through_mitmproxy) = start_mitmproxy(&ours.rig, &server);
    let (_relay, relay_port) = start_relay(server.port);
    let [direct, relayed] =
        [server.port, relay_port].map(|port| Client::new(RequestRoute::Direct(port), &server.authority, KEY));
    let clients = [ours.client.clone(), through_mitmproxy, direct, relayed];
    let peer = format!("mitmproxy {}", tools::version(&tools::mitmdump()));
    let pids = [ours.supervisor, mitmproxy.pid()];

    let [rates, costs] = interleave::<2, _>(ROUNDS, |side| {
        let each = 200;
        let before = cpu_seconds(pids[side]);
        let time = ours.run(clients[side].clone().load(CONNECTIONS, each));
        let count = (CONNECTIONS * each) as f64;
        [count / time, (cpu_seconds(pids[side]) - before) / count]
    });
    let work = format!("Intercepted HTTPS, small requests on {CONNECTIONS} connections");
    compare(&work, &rates[0], (&peer, &rates[1]), Unit::Plain("/s"), Must::AtLeast(25.0));
    compare("The proxy's CPU time for one", &costs[0], (&peer, &costs[1]), Unit::Seconds, Must::Nothing);

    let medians = interleave(ROUNDS, |side| {
        [ours.run(clients[side].clone().latencies()), ours.run(clients[side].clone().delays())]
            .map(|all| spread(&all)[1])
    });
    for (what, [ours, theirs, direct, relayed]) in ["a keep-alive request", "a streamed event"].into_iter().zip(medians)
    {
        let [ours, theirs, relayed] =
            [ours, theirs, relayed].map(|all| Vec::from_iter(all.iter().zip(&direct).map(|(via, not)| via - not)));
        compare(&format!("Latency added to {what}"), &ours, (&peer, &theirs), Unit::Seconds, Must::AtMost(0.2));
        compare("The same", &ours, (RELAY, &relayed), Unit::Seconds, Must::Nothing);
    }

    let everyone = [std::process::id() as i32, ours.supervisor];
    let [speeds, costs] = interleave::<3, _>(ROUNDS, |side| {
        let before = everyone.map(cpu_seconds);
        let whose = usize::from(side == 0);
        let time = ours.run(clients[[0, 2, 3][side]].clone().download(1024));
        [1024.0 / time, cpu_seconds(everyone[whose]) - before[whose]]
    });
    let work = "Intercepted HTTPS, a download of 1 GiB";
    compare(work, &speeds[0], (RELAY, &speeds[2]), Unit::Plain(" MiB/s"), Must::AtLeast(0.85));
    compare("The same", &speeds[0], ("no proxy", &speeds[1]), Unit::Plain(" MiB/s"), Must::Nothing);
    let peer = ("client's and server's with no proxy", &*costs[1]);
    compare("The proxy's CPU time for that", &costs[0], peer, Unit::Seconds, Must::Nothing);
    measure_echo(&ours, &clients[3]);
}

/// A download through the relay keeps the cores as busy, with no part of sbx carrying it.
fn measure_echo(sandbox: &Brokered, relayed: &Client) {
    let downloaders = [Some(&sandbox.client), None, Some(relayed)];
    let mut typist = Typist::attach(&sandbox.rig);
    let [medians, tails] = interleave::<3, _>(ROUNDS, |side| {
        let mut echoes = std::thread::scope(|scope| {
            let typing = scope.spawn(|| typist.echoes());
            while let Some(client) = downloaders[side].filter(|_| !typing.is_finished()) {
                sandbox.run(client.clone().download(1024));
            }
            typing.join().unwrap()
        });
        echoes.sort_by(f64::total_cmp);
        [50, 99].map(|percentile| echoes[echoes.len() * percentile / 100])
    });
    let work = "A key's echo during that download, 99th percentile";
    compare(work, &tails[0], ("when idle", &tails[1]), Unit::Seconds, Must::AtMost(3.0));
    compare("The same", &tails[0], ("during one through the relay", &tails[2]), Unit::Seconds, Must::Nothing);
    compare("Its median", &medians[0], ("when idle", &medians[1]), Unit::Seconds, Must::Nothing);
}
