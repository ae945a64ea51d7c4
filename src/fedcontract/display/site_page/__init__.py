"""The page on which a site's data protection officer reads what the site has done."""
