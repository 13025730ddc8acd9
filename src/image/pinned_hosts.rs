//! Looks each server up once for all the files that come from it.
//!
//! The HTTP client looks a name up for every request, even if it has a connection open. The base image takes 700
//! requests, and a resolver that limits its rate makes each that it drops wait for seconds.

use anyhow::Result;
use sbx_base::sync::lock;
use sbx_net::http_client::{HttpClient, Response, Routing};
use sbx_net::{Destination, HostNetwork, HostOverride};
use std::collections::HashMap;
use std::sync::Mutex;
use url::{Origin, Url};

pub struct PinnedHosts {
    network: HostNetwork,
    unpinned: HttpClient,
    /// Each dials one address. `None` for a server where that did not work.
    pinned: Mutex<HashMap<Origin, Option<HttpClient>>>,
}

impl PinnedHosts {
    pub fn new(network: &HostNetwork) -> Self {
        Self { network: network.clone(), unpinned: HttpClient::new(network), pinned: Mutex::default() }
    }

    /// Follows redirects.
    pub fn get(&self, url: &Url, headers: &[(&str, &str)]) -> Result<Response> {
        let pinned = lock(&self.pinned).entry(url.origin()).or_insert_with(|| self.pin(url)).clone();
        if let Some(client) = pinned {
            match headers.iter().fold(client.get(url), |request, &(name, value)| request.header(name, value)).send() {
                Ok(response) if !response.status().is_redirection() => return Ok(response),
                // Another of its addresses may work, and a redirect may name another of its ports.
                _ => lock(&self.pinned).insert(url.origin(), None),
            };
        }
        let request = self.unpinned.get(url);
        headers.iter().fold(request, |request, &(name, value)| request.header(name, value)).send_following_redirects()
    }

    /// `None` if there is nothing to look up, as when the host's proxy does that, or if the lookup fails.
    fn pin(&self, url: &Url) -> Option<HttpClient> {
        url.domain()?;
        let destination = Destination::of_url(url)?;
        for scheme in ["http", "https"] {
            if self.network.proxies.intercept(&format!("{scheme}://{destination}/").parse().ok()?).is_some() {
                return None;
            }
        }
        let to = *url.socket_addrs(|| None).ok()?.first()?;
        let overrides = vec![HostOverride { host: destination.host, to }];
        Some(HttpClient::routed(&self.network, Routing { overrides, check: None }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    /// Gives every request this response. Returns its port.
    fn server(response: String) -> u16 {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
                write!(&client, "HTTP/1.0 {response}").unwrap();
            }
        });
        port
    }

    fn url(host: &str, port: u16) -> Url {
        format!("http://{host}:{port}/file").parse().unwrap()
    }

    /// For which the server of `url` is at this port of loopback.
    fn pinned_to(url: &Url, port: u16) -> PinnedHosts {
        let hosts = PinnedHosts::new(&HostNetwork::direct(&[]));
        let host = Destination::of_url(url).unwrap().host;
        let overrides = vec![HostOverride { host, to: ([127, 0, 0, 1], port).into() }];
        let client = HttpClient::routed(&hosts.network, Routing { overrides, check: None });
        lock(&hosts.pinned).insert(url.origin(), Some(client));
        hosts
    }

    fn body(hosts: &PinnedHosts, url: &Url) -> String {
        std::io::read_to_string(hosts.get(url, &[]).unwrap().into_body()).unwrap()
    }

    #[test]
    fn a_server_that_is_pinned_is_not_looked_up_again() {
        let url = url("localhost", server("200 OK\r\n\r\nlooked up".into()));
        let hosts = pinned_to(&url, server("200 OK\r\n\r\npinned".into()));
        assert_eq!([body(&hosts, &url), body(&hosts, &url)], ["pinned", "pinned"]);
    }

    #[test]
    fn an_address_that_fails_gives_way_to_a_new_lookup() {
        let url = url("localhost", server("200 OK\r\n\r\nlooked up".into()));
        assert_eq!(body(&pinned_to(&url, server("nonsense\r\n\r\n".into())), &url), "looked up");
    }

    #[test]
    fn a_redirect_reaches_another_port_of_the_same_host() {
        let target = url("localhost", server("200 OK\r\n\r\nmoved".into()));
        let port = server(format!("302 Found\r\nlocation: {target}\r\n\r\n"));
        let url = url("localhost", port);
        assert_eq!(body(&pinned_to(&url, port), &url), "moved");
    }

    #[test]
    fn a_name_is_left_to_the_hosts_proxy_whichever_variable_names_that() {
        let url = url("localhost", 80);
        assert!(PinnedHosts::new(&HostNetwork::direct(&[])).pin(&url).is_some());
        for variable in ["HTTP_PROXY", "HTTPS_PROXY"] {
            let variables = [(variable.into(), "http://127.0.0.1:1".into())].into();
            let env = sbx_base::env::Env { variables, ..Default::default() };
            assert!(PinnedHosts::new(&HostNetwork::with_roots(Vec::new(), &env).unwrap()).pin(&url).is_none());
        }
    }
}
