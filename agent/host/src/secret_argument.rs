//! Gives a secret to a process that takes it only as an argument, without showing it to other users.
//!
//! `/proc/PID/cmdline` shows the text that a process was started with, but the process reads its
//! arguments through a list of pointers. So the secret travels in the environment, which only root
//! can read, and before the process's first instruction its last pointer is turned to that entry.

use std::fs::{File, read_to_string};
use std::io;
use std::os::unix::fs::FileExt;
use std::ptr::null_mut;

use nix::libc;
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;

const WORD: u64 = size_of::<usize>() as u64;

/// Starts the process, whose last argument becomes its variable `flag`, as `flag=VALUE`.
#[allow(unsafe_code)]
pub fn spawn(
    command: &mut tokio::process::Command,
    flag: &str,
) -> io::Result<tokio::process::Child> {
    let trace = |request, pid: i32| {
        // SAFETY: neither request that is made here reads or writes memory.
        match unsafe { libc::ptrace(request, pid, null_mut::<()>(), null_mut::<()>()) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    };
    // SAFETY: the closure makes one system call, and allocates nothing.
    let child = unsafe { command.pre_exec(move || trace(libc::PTRACE_TRACEME, 0)) }.spawn()?;
    let pid = Pid::from_raw(child.id().unwrap_or_default().cast_signed());
    if waitpid(pid, None)? != WaitStatus::Stopped(pid, Signal::SIGTRAP) {
        return Err(io::Error::other("it did not stop at its start"));
    }
    redirect(pid, format!("{flag}=").as_bytes())?;
    trace(libc::PTRACE_DETACH, pid.as_raw()).map(|()| child)
}

/// A new stack holds the count of arguments, their pointers, a zero, and the variables' pointers.
fn redirect(pid: Pid, start: &[u8]) -> io::Result<()> {
    let status = read_to_string(format!("/proc/{pid}/stat"))?;
    let after_name = status.rsplit(')').next().unwrap_or_default();
    let stack = after_name.split_whitespace().nth(25).and_then(|field| field.parse::<u64>().ok());
    let stack = stack.ok_or_else(|| io::Error::other("its stack cannot be found"))?;
    let memory = File::options().read(true).write(true).open(format!("/proc/{pid}/mem"))?;
    let word = |index: u64| {
        let mut bytes = [0; WORD as usize];
        memory.read_exact_at(&mut bytes, stack + index * WORD).map(|()| usize::from_ne_bytes(bytes))
    };
    let count = word(0)? as u64;
    let mut index = count + 2;
    loop {
        let pointer = word(index)?;
        let mut text = vec![0; start.len()];
        memory.read_exact_at(&mut text, pointer as u64)?;
        if text == start {
            return memory.write_all_at(&pointer.to_ne_bytes(), stack + count * WORD);
        }
        index += 1;
    }
}

#[cfg(test)]
mod tests {
    use model::Secret;

    use crate::process::Command;

    #[tokio::test]
    async fn the_process_gets_the_secret_and_its_command_line_does_not() {
        let script = r#"echo "$1"; tr '\0' ' ' < /proc/$$/cmdline"#;
        let command = Command::new("sh", ["-c", script, "sh"]);
        let output = command.secret_flag("-code", &Secret::new("s3cret")).answer().await.unwrap();
        let (argument, shown) = output.split_once('\n').unwrap();
        assert_eq!(argument, "-code=s3cret");
        assert!(shown.ends_with("sh -code=hidden ") && !shown.contains("s3cret"), "{shown}");
    }
}
