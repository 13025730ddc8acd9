//! Answers init's calls. Any process in the guest can make them, and none gives it anything new.

use super::Server;
use super::requests::put;
use crate::fuse::{Arguments, IoctlIn, IoctlOut};
use rustix::io::{Errno, Result};
use sbx_protocol::shares::{Answer, CALL_IOCTL, Call};

impl Server {
    pub(super) fn ioctl(&mut self, mut arguments: Arguments<'_>, reply: &mut Vec<u8>) -> Result<()> {
        if arguments.take::<IoctlIn>()?.command != CALL_IOCTL {
            return Err(Errno::NOSYS);
        }
        let call = serde_json::from_slice(arguments.0).map_err(|_| Errno::INVAL)?;
        let answer = serde_json::to_vec(&self.answer(call)?).map_err(|_| Errno::INVAL)?;
        put(reply, IoctlOut { result: answer.len() as u32, unused: [0; 3] });
        reply.extend(answer);
        Ok(())
    }

    pub(super) fn answer(&mut self, call: Call) -> Result<Answer> {
        let mut answer = Answer::default();
        match call {
            Call::Sync => {
                self.follow_host(None);
                // Otherwise init has only come back for more.
                if !self.cache.hints.is_being_applied() {
                    self.recheck_recent();
                }
                answer.hints = self.cache.hints.take();
            }
            Call::Closed(nodes) => nodes.into_iter().try_for_each(|node| self.note_closed(node))?,
            Call::Settle => self.finish_closed(None)?,
            Call::Lock(target, span, kind) => self.lock(target, span, kind)?,
            Call::Unlock(target, span, most) => self.unlock(target, span, most)?,
            Call::TestLock(node, span, kind) => answer.conflict = self.test_lock(node, span, kind)?,
        }
        // Init comes back after each batch, and so tells that it has acted on it.
        answer.has_more = !self.cache.hints.is_empty() || !answer.hints.is_empty();
        Ok(answer)
    }
}
