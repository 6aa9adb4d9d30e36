# A stand-in for python:slim: Debian, with Python in /usr/local and no compiler. It trusts what this machine trusts.
FROM debian-base
COPY local /usr/local
COPY ca-certificates.crt /etc/ssl/certs/
ENV PATH=/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin PIP_CERT=/etc/ssl/certs/ca-certificates.crt
