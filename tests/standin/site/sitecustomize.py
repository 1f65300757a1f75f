from tests.standin.install import install

install()
