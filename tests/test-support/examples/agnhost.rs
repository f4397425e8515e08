//! Stands in for the two commands of Kubernetes' test image `agnhost` that cyclonus runs. The lab
//! compiles this file by itself, so it uses only the standard library.

use std::error::Error;
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

type Outcome = Result<(), Box<dyn Error>>;

fn main() -> Outcome {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["serve-hostname", "--tcp", "--http=false", "--port", port] => serve_tcp(port.parse()?),
        ["serve-hostname", "--udp", "--http=false", "--port", port] => serve_udp(port.parse()?),
        ["connect", address, timeout, protocol] => {
            let seconds = timeout.trim_start_matches("--timeout=").trim_end_matches('s');
            connect(address.parse()?, Duration::from_secs(seconds.parse()?), protocol)
        }
        _ => Err(format!("unknown command: {arguments:?}").into()),
    }
}

fn serve_tcp(port: u16) -> Outcome {
    TcpListener::bind(("0.0.0.0", port))?.incoming().for_each(drop);
    Ok(())
}

fn serve_udp(port: u16) -> Outcome {
    let socket = UdpSocket::bind(("0.0.0.0", port))?;
    loop {
        let (_, caller) = socket.recv_from(&mut [0; 64])?;
        // An answer that a firewall refuses is the caller's failure, and must not end the server.
        let _ = socket.send_to(b"here", caller);
    }
}

fn connect(address: SocketAddr, timeout: Duration, protocol: &str) -> Outcome {
    match protocol {
        "--protocol=tcp" => drop(TcpStream::connect_timeout(&address, timeout)?),
        "--protocol=udp" => {
            let socket = UdpSocket::bind(("0.0.0.0", 0))?;
            socket.set_read_timeout(Some(timeout))?;
            socket.connect(address)?;
            socket.send(b"anyone?")?;
            socket.recv(&mut [0; 64])?;
        }
        other => return Err(format!("unknown flag: {other}").into()),
    }
    Ok(())
}
