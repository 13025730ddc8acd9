use crate::terminal::Output;
use crate::ui::ReaderLeft;
use crate::{parse, wait};
use anyhow::Result;
use sbx_protocol::frame::Frame;
use sbx_sandbox::{Environment, Name, block_on};
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;

/// Print the output of a detached run
#[derive(clap::Args)]
pub struct Args {
    /// The sandbox
    #[arg(value_parser = parse::<Name>)]
    name: Name,
    /// Go on until it has ended
    #[arg(short, long)]
    follow: bool,
}

/// Shows the whole frames that have come. `unshown` keeps the start of the next.
fn show(log: &mut File, unshown: &mut Vec<u8>, output: &mut Output) -> Result<()> {
    block_on(async {
        while log.take(1 << 20).read_to_end(unshown)? > 0 {
            let (mut rest, mut left) = (&unshown[..], unshown.len());
            while let Ok(frame) = Frame::read(&mut rest).await {
                left = rest.len();
                match frame {
                    Frame::Output(data) => output.standard.write(data).await,
                    Frame::ErrorOutput(data) => output.errors.write(data).await,
                    _ => Ok(()),
                }
                .map_err(|error| {
                    if error.kind() == ErrorKind::BrokenPipe { anyhow::Error::from(ReaderLeft) } else { error.into() }
                })?;
            }
            unshown.drain(..unshown.len() - left);
        }
        Ok(())
    })
}

pub fn run(environment: &Environment<'_>, args: Args) -> Result<u8> {
    let sandbox = environment.store.get(&args.name)?;
    let job = if args.follow { wait::awaited_job(environment, &sandbox) } else { wait::detached_job(&sandbox) }?;
    let (number, mut output, mut unshown) = (job.number, Output::for_replay(job.has_terminal), Vec::new());
    let [older, newer] = sandbox.job_logs(number);
    let (mut current, inode) = (File::open(older).ok(), |file: &File| file.metadata().map(|found| found.ino()).ok());
    loop {
        let is_last = !args.follow || wait::ended(&sandbox, number)?.is_some();
        // Opened first, for if it is another file, the current one has stopped growing.
        let next =
            File::open(&newer).ok().filter(|next| current.as_ref().is_none_or(|current| inode(current) != inode(next)));
        current.iter_mut().try_for_each(|log| show(log, &mut unshown, &mut output))?;
        if let Some(next) = next {
            show(current.insert(next), &mut unshown, &mut output)?;
        }
        if is_last {
            return Ok(0);
        }
        std::thread::sleep(wait::POLL);
    }
}
