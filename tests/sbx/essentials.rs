//! What every back end must do. The lab runs this same test on KVM.

use crate::mock::{KEY, Mock};
use crate::rig::{self, Rig};

const SCRIPT: &str = r#"
nproc
cat from-host
echo from-guest > from-guest
echo kept > ~/on-disk
curl -sS -o /dev/null -w '%{http_code}\n' -H "x-api-key: $ANTHROPIC_API_KEY" -d '{}' https://api.anthropic.com/v1/messages
curl -sS https://unlisted.test/ | head -1
exit 7
"#;

#[test]
fn a_sandbox_runs_shares_injects_refuses_and_restarts() {
    let mut rig = Rig::new();
    let mock = Mock::start(&mut rig, "true");
    rig.env.push(("ANTHROPIC_API_KEY", KEY.into()));
    rig.write("from-host", "hello\n");
    let flags =
        format!("run shell --name box --cpus 2 -m 512m --allow-network api.anthropic.com {} -- -c", mock.flags());
    let ran = rig.sbx(&[flags.split(' ').collect(), vec![SCRIPT]].concat());
    ran.fails(7, &[]);
    assert_eq!(ran.out, "2\nhello\n200\nBlocked by network policy: domain unlisted.test:443\n");
    assert_eq!(rig.read("from-guest"), "from-guest\n");
    let requests = mock.requests();
    assert_eq!((requests.len(), requests[0].credential.as_str()), (1, KEY));
    assert_eq!(rig.json("inspect box")["backend"], rig::backend());

    crate::confinement::check_processes(&rig, "box");

    let pids = rig.pids("box");
    rig.line("stop box").ok();
    assert!(!pids.into_iter().any(rig::is_alive));
    assert_eq!(rig.json("ls")[0]["status"], "stopped");
    let again = rig.sh("cat ~/on-disk; curl -sS https://unlisted.test/ | grep -c Blocked").ok();
    assert_eq!(again, "kept\n1\n");
}
